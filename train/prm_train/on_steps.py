"""Training a PRM's head, and its model, on labelled steps."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import nn

from prm.evaluation.first_error import FirstErrorMetrics, passing_threshold
from prm.model.config import ModelSpec
from prm.model.seen import SEEN_FILE, read_seen, write_seen
from prm.model.shards import Whole
from prm.records import Trace
from prm.text.messages import is_none
from prm_train.config import ClassWeights, TrainConfig
from prm_train.data.steps import StepEncoder, excluding, pair_store
from prm_train.data.store import Store
from prm_train.engine.engine import Engine
from prm_train.engine.fit import Check
from prm_train.engine.job import FitSummary, Job, TrainingPlan
from prm_train.engine.ranks import on_first_rank
from prm_train.engine.training import EXAMPLES_FILE, Training
from prm_train.models import validation
from prm_train.models.reward_model import Skeleton, head_kind, load_reward_model
from prm_train.objectives.pairs import Pair, PairObjective
from prm_train.objectives.steps import StepExample, StepObjective
from prm_train.probing.run import ProbePlan, ProbeTraining

log = logging.getLogger(__name__)

PAIRS_FILE = "pairs.arrow"
CHANCE_AUROC = 0.55


class TrainSummary(FitSummary):
    traces: int
    validation_traces: int
    labelled_steps: int  # the validation's too
    truncated_labels: int  # past the limit on tokens, and so not trained on
    labels_after_error: int = 0  # the data's own, after a trace's first error, that were not used
    labelled_by: dict[str, int] = {}  # traces, by what they say of themselves
    threshold: float
    temperature: float
    validation_loss: float | None = None
    validation: FirstErrorMetrics | None = None  # against the labels that the threshold was fitted to
    layer: int | None = Field(None, exclude_if=is_none)  # that a probe reads
    loss_by_layer: dict[int, float] | None = Field(None, exclude_if=is_none)
    # Of an implicit PRM: whether its scores use the reference, and how each way tells held-out outcomes.
    reference: bool | None = Field(None, exclude_if=is_none)
    outcome_auroc: dict[str, float] | None = Field(None, exclude_if=is_none)
    beta: float | None = Field(None, exclude_if=is_none)


class PRMTraining(Training[TrainConfig, TrainSummary]):
    """`split` is the rule that cut the traces' steps, if they do not say."""

    summary, method = TrainSummary, "training on labelled steps"

    def __init__(self, model: str | Path, config: TrainConfig, split: str = "auto") -> None:
        super().__init__(model, config)
        self.split = split

    def train(self, records: Iterable[Trace], job: Job) -> TrainSummary:
        return self.train_on([records], job)

    def train_on(self, sources: Sequence[Iterable[Trace]], job: Job) -> TrainSummary:
        kept = [excluding(source, self.config.exclude) for source in sources]
        if self._is_probe:
            on_first_rank(lambda: ProbeTraining(self.model, self.config, self.split).train(kept, job))
            summary = TrainSummary(**on_first_rank(lambda: self.described(job)), path=job.out.absolute())
        else:
            summary = super().train(chain(*kept), job)
        if not (summary.validation or summary.outcome_auroc):
            log.warning(
                "The validation traces cannot set a threshold for wrong steps, so it stays %g. That takes "
                "right and wrong steps. If you have both, give more problems, or raise train.validation.",
                summary.threshold,
            )
        if summary.outcome_auroc and (best := max(summary.outcome_auroc.values())) < CHANCE_AUROC:
            log.warning(
                "This PRM hardly tells right from wrong: its AUROC on held-out outcomes is %.2f, where 0.5 "
                "is chance.",
                best,
            )
        return summary

    def plan_on(self, sources: Sequence[Iterable[Trace]], seed: int) -> TrainingPlan | ProbePlan:
        kept = [excluding(source, self.config.exclude) for source in sources]
        if self._is_probe:
            return ProbeTraining(self.model, self.config, self.split).plan(kept)
        return self.plan(chain(*kept), seed)

    @property
    def _is_probe(self) -> bool:
        return head_kind(self.model, self.config) == "probe"

    def settings(self) -> dict[str, Any]:
        return {"split": self.split}

    def skeleton(self) -> nn.Module:
        return Skeleton.of(self.model, self.config).parameters(self.config)

    def encode(self, records: Iterable[Trace], folder: Path) -> dict[str, Any]:
        skeleton = Skeleton.of(self.model, self.config)
        encoder = StepEncoder(skeleton.encoder, skeleton.limit(self.config), self.config, self.split)
        notes = self.stored(encoder, records, skeleton.folder, skeleton.spec, folder)
        if self.config.loss == "pairwise":
            pair_store(self.parts(folder)[0], folder / PAIRS_FILE)
        return notes

    def stored(
        self, encoder: StepEncoder, records: Iterable[Trace], start: Path, spec: ModelSpec, folder: Path
    ) -> dict[str, Any]:
        """Write the traces' examples into `folder`. `start` and `spec` are of the model as it begins."""
        encoder.store(records, folder / EXAMPLES_FILE)
        if self.config.carry_to:
            encoder.right_solutions(self.config.carry_to, folder / "right.arrow")
        write_seen(folder, chain(encoder.problem_keys(), read_seen(start) or ()))
        return {
            "spec": encoder.trained_spec(spec).model_dump(),
            "weights": encoder.class_weights().model_dump(),
            "facts": {
                "traces": encoder.traces,
                "validation_traces": self.parts(folder)[1].index.examples,
                "labelled_steps": encoder.labelled,
                "truncated_labels": encoder.truncated.total(),
                "labels_after_error": encoder.after_error,
                "labelled_by": dict(encoder.labelled_by),
            },
        }

    def examples(self, folder: Path) -> Store[Any]:
        return Store(folder / PAIRS_FILE, Pair) if self.config.loss == "pairwise" else self.parts(folder)[0]

    def parts(self, folder: Path) -> tuple[Store[StepExample], Store[StepExample]]:
        return Store(folder / EXAMPLES_FILE, StepExample).split(
            self.config.validation, self.config.max_validation
        )

    def start(self, notes: dict[str, Any], folder: Path, seed: int) -> None:
        self.spec, self.weights = ModelSpec(**notes["spec"]), ClassWeights(**notes["weights"])
        self.data, self.held_out = folder, self.parts(folder)[1]
        self.checkpoint = load_reward_model(self.model, self.spec, self.config, seed)
        self.objective = (
            PairObjective(self.checkpoint.model)
            if self.config.loss == "pairwise"
            else StepObjective(self.checkpoint.model, self.config.lm_loss_weight, self.weights)
        )

    def first_check(self, updates: int) -> int:
        return self.config.eval_every or max(50, updates // 10)

    def check(self, engine: Engine[Any]) -> Check:
        model, config = self.checkpoint.model, self.config
        readings = validation.read(engine, model, self.held_out)
        metrics = validation.losses(readings, config.loss == "pairwise", self.weights)
        loss = metrics.get("validation_loss")
        # A threshold belongs to its temperature, so both change or neither does.
        facts = self.spec.model_dump(include={"threshold", "temperature"}) | {"validation_loss": loss}
        temperature = validation.fit_temperature(*readings.steps.labelled) or self.spec.temperature
        if fitted := validation.best_threshold(readings.steps, temperature):
            threshold, found = fitted
            if config.carry_to and found.clean_accuracy:
                scores = validation.read(engine, model, Store(self.data / "right.arrow", StepExample)).scores(
                    temperature
                )
                threshold = passing_threshold(scores, found.clean_accuracy)
            facts |= {"threshold": threshold, "temperature": temperature, "validation": found.model_dump()}
            metrics["validation_f1"] = found.f1 or 0.0
        elif self.spec.threshold == 0.5:  # which means the same at any temperature
            facts["temperature"] = temperature
        merits = {"best_loss": None if loss is None else -loss, "best_f1": metrics.get("validation_f1")}
        return Check(self.first_check(engine.updates), metrics, merits.get(config.keep), facts)

    def save(self, folder: Path, check: Check, whole: Whole) -> None:
        fitted = {key: check.facts[key] for key in ("threshold", "temperature")}
        self.checkpoint.spec = self.spec.model_copy(update=fitted)
        self.checkpoint.save(folder, whole)
        shutil.copyfile(self.data / SEEN_FILE, folder / SEEN_FILE)
