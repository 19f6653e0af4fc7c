"""Training a PRM on labelled traces."""

import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from prm.evaluation.first_error import FirstErrorMetrics, passing_threshold
from prm.model.config import ModelSpec
from prm.model.seen import SEEN_FILE, read_seen, write_seen
from prm.records import Trace
from prm.text.steps import SplitRule
from prm_train.config import ClassWeights, TrainConfig
from prm_train.data.steps import StepEncoder, pair_store
from prm_train.data.store import Store
from prm_train.engine.deepspeed_json import settled
from prm_train.engine.dry_run import dry_run
from prm_train.engine.engine import Engine
from prm_train.engine.fit import Check
from prm_train.engine.job import FitSummary, Job
from prm_train.engine.ranks import count_ranks
from prm_train.engine.training import Course, TrainingData, run_course
from prm_train.models import reward_model as starting_point
from prm_train.models import validation
from prm_train.models.reward_model import Skeleton
from prm_train.objectives.base import Objective
from prm_train.objectives.pairs import Pair, PairObjective
from prm_train.objectives.steps import StepExample, StepObjective

log = logging.getLogger(__name__)


class TrainSummary(FitSummary):
    traces: int
    validation_traces: int
    labelled_steps: int  # the validation's too
    truncated_labels: int  # past the limit on tokens, and so not trained on
    labels_after_error: int = 0  # the data's own, after a trace's first error, that were not used
    threshold: float
    temperature: float
    validation_loss: float | None = None
    validation: FirstErrorMetrics | None = None  # against the labels that the threshold was fitted to


def train_prm(
    model: str | Path, traces: Iterable[Trace], config: TrainConfig, job: Job, split: SplitRule = "auto"
) -> TrainSummary:
    """Start from a language model or a PRM, and write a checkpoint to `job.out`. `traces` is read once.

    `split` is the rule that cut their steps, if they do not say.
    """
    config = settled(config, count_ranks(config.nproc))
    summary = TrainSummary(**run_course(model, _data(model, traces, config, job.seed, split), config, job))
    if summary.validation is None:
        log.warning("The validation traces cannot set a threshold, so it stays %g.", summary.threshold)
    return summary


def plan_prm(
    model: str | Path, traces: Iterable[Trace], config: TrainConfig, seed: int, split: SplitRule = "auto"
) -> dict[str, Any]:
    """What `train_prm` would do, found without loading weights."""
    config = settled(config, count_ranks(config.nproc))
    parameters = Skeleton.of(model, config).parameters(config)
    return dry_run(parameters, _data(model, traces, config, seed, split), config, seed)


@dataclass(frozen=True)
class _Lesson:
    """What a rank needs, besides the training examples."""

    model: str | Path
    spec: ModelSpec
    config: TrainConfig
    seed: int
    weights: ClassWeights
    held_out: Store[StepExample]
    right: Store[StepExample] | None  # of `carry_to`
    seen: Path


def _data(
    model: str | Path, traces: Iterable[Trace], config: TrainConfig, seed: int, split: SplitRule
) -> TrainingData:
    def parts(folder: Path) -> tuple[Store[StepExample], Store[StepExample]]:
        return Store(folder / "steps.arrow", StepExample).split(config.validation, config.max_validation)

    def encode(traces: Iterable[Trace], folder: Path) -> dict[str, Any]:
        outline = Skeleton.of(model, config)
        encoder = StepEncoder(outline.encoder, outline.limit(config), config, split)
        encoder.store(traces, folder / "steps.arrow")
        if config.carry_to:
            encoder.right_solutions(config.carry_to, folder / "right.arrow")
        write_seen(folder, chain(encoder.problem_keys(), read_seen(outline.folder) or ()))
        training, held_out = parts(folder)
        if config.loss == "pairwise":
            pair_store(training, folder / "pairs.arrow")
        return {
            "spec": encoder.trained_spec(outline.spec).model_dump(),
            "weights": encoder.class_weights().model_dump(),
            "facts": {
                "traces": encoder.traces,
                "validation_traces": held_out.index.examples,
                "labelled_steps": encoder.labelled,
                "truncated_labels": encoder.truncated.total(),
                "labels_after_error": encoder.after_error,
            },
        }

    def open_course(notes: dict[str, Any], folder: Path) -> Course:
        training, held_out = parts(folder)
        right = Store(folder / "right.arrow", StepExample) if config.carry_to else None
        spec, weights = ModelSpec(**notes["spec"]), ClassWeights(**notes["weights"])
        lesson = _Lesson(model, spec, config, seed, weights, held_out, right, folder / SEEN_FILE)
        examples = Store(folder / "pairs.arrow", Pair) if config.loss == "pairwise" else training
        return Course(examples, notes["facts"], partial(_Learner, lesson))

    return TrainingData(traces, encode, open_course, {"split": split})


class _Learner:
    def __init__(self, lesson: _Lesson) -> None:
        self.lesson, config = lesson, lesson.config
        self.checkpoint = starting_point.load(lesson.model, lesson.spec, config, lesson.seed)
        self.objective: Objective[Any] = (
            PairObjective(self.checkpoint.model)
            if config.loss == "pairwise"
            else StepObjective(self.checkpoint.model, config.lm_loss_weight, lesson.weights)
        )

    def first_check(self, updates: int) -> int:
        return self.lesson.config.eval_every or max(50, updates // 10)

    def check(self, engine: Engine[Any]) -> Check:
        lesson, model, config = self.lesson, self.checkpoint.model, self.lesson.config
        readings = validation.read(engine, model, lesson.held_out)
        metrics = validation.losses(readings, config.loss == "pairwise", lesson.weights)
        loss = metrics.get("validation_loss")
        # A threshold belongs to its temperature, so both change or neither does.
        facts = lesson.spec.model_dump(include={"threshold", "temperature"}) | {"validation_loss": loss}
        temperature = validation.fit_temperature(*readings.steps.labelled) or lesson.spec.temperature
        if fitted := validation.best_threshold(readings.steps, temperature):
            threshold, found = fitted
            if lesson.right and found.clean_accuracy:
                scores = validation.read(engine, model, lesson.right).scores(temperature)
                threshold = passing_threshold(scores, found.clean_accuracy)
            facts |= {"threshold": threshold, "temperature": temperature, "validation": found.model_dump()}
            metrics["validation_f1"] = found.f1 or 0.0
        elif lesson.spec.threshold == 0.5:  # which means the same at any temperature
            facts["temperature"] = temperature
        merits = {"best_loss": None if loss is None else -loss, "best_f1": metrics.get("validation_f1")}
        return Check(self.first_check(engine.updates), metrics, merits.get(config.keep), facts)

    def save(self, folder: Path, check: Check) -> None:
        fitted = {key: check.facts[key] for key in ("threshold", "temperature")}
        self.checkpoint.spec = self.lesson.spec.model_copy(update=fitted)
        self.checkpoint.save(folder)
        shutil.copyfile(self.lesson.seen, folder / SEEN_FILE)
