"""Training a PRM on labelled traces."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from prm.data.files import atomic, require_new
from prm.data.records import Trace, prompt_text
from prm.errors import InputError
from prm.evaluation.first_error import FirstErrorMetrics
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, ModelSpec
from prm.model.encoder import Encoder
from prm.model.folders import find_checkpoint, holds_prm
from prm.model.loading import context_length, load_language_model
from prm.model.reward_model import RewardModel
from prm.model.seen import read_seen, write_seen
from prm.settings import derive_seed
from prm_train.config import TrainConfig
from prm_train.fit import FitSummary, Job, fit
from prm_train.objectives.steps import StepExample, StepObjective
from prm_train.ranks import run_on_ranks
from prm_train.threshold import right_solutions, set_threshold

log = logging.getLogger(__name__)


class TrainSummary(FitSummary):
    labelled_steps: int
    truncated_labels: int  # past the model's context, and so not trained on
    threshold: float | None = None
    validation: FirstErrorMetrics | None = None  # against the labels that the threshold was fitted to


def train_prm(model: str | Path, traces: Sequence[Trace], config: TrainConfig, job: Job) -> TrainSummary:
    """Start from a language model or an earlier PRM, and write a checkpoint to `job.out`."""
    require_new(job.out, folder=True)
    if len(rules := {trace.split for trace in traces} - {"auto"}) > 1:
        raise InputError(f"The traces were split into steps by different rules: {sorted(rules)}.")
    training, validation = split_by_problem(traces, config.validation)
    examples = right_solutions(config.carry_to) if config.carry_to else []
    with atomic(job.out) as draft:
        summary = run_on_ranks(partial(_fit, model, training, config, replace(job, out=draft)), config.nproc)
        summary.threshold, summary.validation = set_threshold(draft, validation, examples)
        inherited = read_seen(find_checkpoint(model)) if holds_prm(model) else None
        write_seen(draft, [*(t.prompt for t in traces), *(item.prompt for item in examples)], inherited or ())
    return summary


def split_by_problem(traces: Sequence[Trace], share: float) -> tuple[list[Trace], list[Trace]]:
    """A problem's side depends on its text alone, so retraining never sees a validation problem."""
    sides: tuple[list[Trace], list[Trace]] = [], []
    for trace in traces:
        sides[derive_seed(0, "validation", prompt_text(trace.prompt)) < share * 2**63].append(trace)
    return sides if sides[0] else (sides[1], [])


def step_targets(trace: Trace, soft: bool, after_error: bool = False) -> list[float | None]:
    """What to train each step towards; by default up to and including the first error."""
    targets: list[float | None] = []
    for label, value in zip(trace.labels, trace.values or [None] * len(trace.labels), strict=True):
        targets.append(value if soft and value is not None else None if label is None else float(label))
        if label is False and not after_error:
            break
    return targets


def _fit(model: str | Path, traces: Sequence[Trace], config: TrainConfig, job: Job) -> TrainSummary:
    checkpoint = _starting_point(model, traces, config, job.seed)
    examples, truncated = _examples(checkpoint, traces, config)
    objective = StepObjective(checkpoint.model, config.lm_loss_weight)
    summary = fit(objective, examples, config, job, partial(checkpoint.save, job.out))
    labelled = objective.totals(examples)["steps"]
    return TrainSummary(**summary.model_dump(), labelled_steps=labelled, truncated_labels=truncated)


def _starting_point(model: str | Path, traces: Sequence[Trace], config: TrainConfig, seed: int) -> Checkpoint:
    if holds_prm(model):
        checkpoint = Checkpoint.load(find_checkpoint(model))
        if config.head not in (None, checkpoint.spec.head):
            raise InputError(f"train.head is ({config.head}), but {model} has ({checkpoint.spec.head}).")
    else:
        language_model, tokenizer = load_language_model(model)
        head = config.head or HeadConfig()
        checkpoint = Checkpoint(RewardModel(language_model, head), tokenizer, ModelSpec(head=head))
    if rule := next((trace.split for trace in traces if trace.split != "auto"), None):
        checkpoint.spec = checkpoint.spec.model_copy(update={"split": rule})
    torch.manual_seed(seed)
    language_model = checkpoint.model.backbone.model
    if config.lora and checkpoint.adapter is None:
        from prm.model.lora import add_lora  # peft takes seconds to import

        checkpoint.adapter = add_lora(language_model, config.lora)
    elif config.lora and config.lora.rank != (rank := checkpoint.adapter.active_peft_config.r):
        raise InputError(
            f"train.lora.rank is {config.lora.rank}, but the adapter in {model} has rank {rank}."
        )
    output = language_model.get_output_embeddings()
    if (
        checkpoint.spec.head.kind == "linear"
        and output.weight is not language_model.get_input_embeddings().weight
    ):
        output.requires_grad_(False)  # unused, so it needs no optimiser state
    return checkpoint


def _examples(
    checkpoint: Checkpoint, traces: Sequence[Trace], config: TrainConfig
) -> tuple[list[StepExample], int]:
    encoder = Encoder(checkpoint.tokenizer, checkpoint.spec.template)
    limit = context_length(checkpoint.model.backbone.model)
    examples, truncated = [], 0
    for trace in traces:
        targets = step_targets(trace, config.labels == "soft", config.after_error)
        segments = encoder.encode(trace.prompt, trace.completions[: len(targets)])
        while targets and (targets[-1] is None or sum(map(len, segments)) > limit):
            truncated += targets.pop() is not None
            segments.pop()
        if targets:
            examples.append(StepExample(segments, targets, correct=trace.first_error is None))
    if truncated:
        log.warning("%d labels lie past the model's context of %d tokens, and are dropped.", truncated, limit)
    if not examples:
        raise InputError("There is no labelled step to train on.")
    return examples, truncated
