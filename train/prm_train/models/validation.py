"""A PRM on its held-out problems: loss and accuracy, and the temperature and threshold that suit them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from prm.errors import Diverged
from prm.evaluation.first_error import FirstErrorMetrics, first_error_metrics, fit_threshold
from prm.model.reward_model import RewardModel
from prm.scoring import first_below
from prm_kernels import TreePlan
from prm_train.config import ClassWeights
from prm_train.data.steps import NO_ERROR
from prm_train.data.store import Store
from prm_train.engine.engine import Engine
from prm_train.objectives.pairs import siblings
from prm_train.objectives.steps import StepExample, weighted

TEMPERATURES = 0.25, 16.0
# Fewer labels of a class would fit the temperature to chance.
FEWEST_LABELS = 10
_CHUNK = 256  # traces


@dataclass
class Readings:
    """A model's logits for a store's traces, without their tokens."""

    logits: list[list[float]] = field(default_factory=list)
    targets: list[Sequence[float | None]] = field(default_factory=list)
    first_errors: list[int | None] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # of each better sibling over a worse
    step_counts: list[int] = field(default_factory=list)  # without the end; 0 for a trick

    @property
    def steps(self) -> "Readings":
        """Of the data's own steps alone."""
        kept = [(row, count) for row, count in enumerate(self.step_counts) if count]
        return Readings(
            [self.logits[row][:count] for row, count in kept],
            [self.targets[row][:count] for row, count in kept],
            [self.first_errors[row] for row, _ in kept],
        )

    @property
    def labelled(self) -> tuple[Tensor, Tensor]:
        """The logits and targets of the labelled steps."""
        rows = zip(self.logits, self.targets, strict=True)
        steps = [(x, t) for row in rows for x, t in zip(*row, strict=True) if t is not None]
        logits, targets = torch.tensor(steps, dtype=torch.float64).view(-1, 2).unbind(1)
        return logits, targets

    def scores(self, temperature: float) -> list[list[float]]:
        return [(torch.tensor(row) / temperature).sigmoid().tolist() for row in self.logits]


def read(engine: Engine[Any], model: RewardModel, store: Store[StepExample]) -> Readings:
    readings = Readings()
    for examples in chunks(store):
        logits = engine.read(examples, partial(_step_logits, model))
        if not all(math.isfinite(logit) for row in logits for logit in row):
            raise Diverged(
                f"A held-out score is not a number after update {engine.updates_done}. Try a lower lr."
            )
        readings.logits += logits
        readings.targets += [example.targets for example in examples]
        readings.first_errors += [example.first_error for example in examples]
        readings.step_counts += [0 if one.trick else len(one.targets) - one.ends for one in examples]
        readings.margins += [logits[a][step] - logits[b][step] for a, b, step in siblings(examples)]
    return readings


def losses(readings: Readings, pairwise: bool, weights: ClassWeights) -> dict[str, float]:
    """The training loss and accuracy, without the language-model term. Empty if there is nothing to count."""
    if pairwise:
        margins = torch.tensor(readings.margins)
        each, hits = -logsigmoid(margins), margins > 0
    else:
        logits, targets = readings.labelled
        each = binary_cross_entropy_with_logits(logits, *weighted(targets, weights), reduction="none")
        hits = (logits >= 0) == (targets >= 0.5)
    if not len(each):
        return {}
    return {"validation_loss": each.mean().item(), "validation_accuracy": hits.float().mean().item()}


def fit_temperature(logits: Tensor, targets: Tensor) -> float | None:
    """The one with the least cross-entropy, or None if a class is too rare to tell.

    Targets are pulled in as Platt's are, since labels that a model separates would drive it to zero.
    """
    right, wrong = targets.sum(), (1 - targets).sum()
    if min(right, wrong) < FEWEST_LABELS:
        return None
    targets = targets * (right + 1) / (right + 2) + (1 - targets) / (wrong + 2)
    low, high = TEMPERATURES
    for _ in range(20):  # the loss is convex in 1 / temperature
        middle = math.sqrt(low * high)
        overconfident = (((logits / middle).sigmoid() - targets) * logits).sum() > 0
        low, high = (middle, high) if overconfident else (low, middle)
    return round(middle, 4)


def best_threshold(readings: Readings, temperature: float) -> tuple[float, FirstErrorMetrics] | None:
    told = [
        pair
        for pair in zip(readings.scores(temperature), readings.first_errors, strict=True)
        if pair[1] is not None
    ]
    scores, true = [row for row, _ in told], [None if error == NO_ERROR else error for _, error in told]
    if (threshold := fit_threshold(scores, true)) is None:
        return None
    return threshold, first_error_metrics([first_below(row, threshold) for row in scores], true)


def chunks(store: Store[StepExample]) -> Iterator[list[StepExample]]:
    """Of whole problems, so that siblings meet."""
    chunk: list[StepExample] = []
    for problem in store.problems():
        chunk += problem
        if len(chunk) >= _CHUNK:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _step_logits(model: RewardModel, plan: TreePlan) -> list[list[float]]:
    logits = iter(model(plan)[0].logits.tolist())
    return [list(islice(logits, len(steps))) for steps in plan.steps]
