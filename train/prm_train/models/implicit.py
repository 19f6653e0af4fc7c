"""Making scores of an implicit PRM's log-probabilities, by held-out outcomes and no step label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from prm.errors import Diverged
from prm.evaluation.first_error import best_threshold
from prm.model.heads.implicit import step_values
from prm.model.reward_model import RewardModel
from prm.stats import auroc
from prm_kernels import TreePlan
from prm_train.data.store import Store
from prm_train.engine.engine import Engine
from prm_train.models.validation import FEWEST_LABELS, chunks
from prm_train.objectives.steps import StepExample


@dataclass(frozen=True)
class Lowest:
    """The lowest value in each trace, by one way of scoring."""

    of_steps: Tensor
    with_end: Tensor


@dataclass(frozen=True)
class Calibration:
    """A score is `sigmoid(weight * value + bias)`."""

    reference: bool
    weight: float
    bias: float
    threshold: float = 0.5
    loss: float | None = None
    auroc: float | None = None


def read(
    engine: Engine[Any], model: RewardModel, store: Store[StepExample]
) -> tuple[dict[bool, Lowest], Tensor]:
    """By whether the reference counts; and each trace's outcome. Tricks are left out."""
    rows: list[list[float]] = []
    for chunk in chunks(store):
        examples = [one for one in chunk if not one.trick]
        for one, both in zip(examples, engine.read(examples, partial(_values, model)), strict=True):
            if not all(math.isfinite(value) for values in both for value in values):
                raise Diverged(
                    f"A held-out score is not a number after update {engine.updates_done}. Try a lower lr."
                )
            lowest = [min(part) for values in both for part in (values[: len(values) - one.ends], values)]
            rows.append([*lowest, one.correct])
    *columns, correct = torch.tensor(rows, dtype=torch.float64).view(-1, 5).unbind(1)
    return {False: Lowest(*columns[:2]), True: Lowest(*columns[2:])}, correct


def calibrate(reference: bool, lowest: Lowest, correct: Tensor) -> Calibration | None:
    """So that a trace's lowest score is its chance of being right. None if an outcome is too rare to tell."""
    right, wrong = correct.sum(), (1 - correct).sum()
    if min(right, wrong) < FEWEST_LABELS:
        return None
    # Pulled in as Platt's are, since outcomes that the values separate would give an endless weight.
    targets = correct * (right + 1) / (right + 2) + (1 - correct) / (wrong + 2)
    weight, bias = _logistic(lowest.with_end, targets)
    steps = (weight * lowest.of_steps + bias).sigmoid().numpy()
    clean = correct.bool().numpy()
    threshold = best_threshold(np.where(clean, 0, steps), np.where(clean, steps, 1), clean)
    loss = binary_cross_entropy_with_logits(weight * lowest.with_end + bias, correct).item()
    return Calibration(reference, weight, bias, threshold or 0.5, loss, auroc(lowest.with_end.numpy(), clean))


def _logistic(values: Tensor, targets: Tensor) -> tuple[float, float]:
    """The weight stays positive: a less likely step must never score more."""
    mean, spread = values.mean(), values.std().clamp(min=1e-6)
    fitted = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    search = torch.optim.LBFGS([fitted], max_iter=100, line_search_fn="strong_wolfe")

    def slope() -> Tensor:
        return torch.nn.functional.softplus(fitted[0]) + 0.01

    def loss() -> Tensor:
        search.zero_grad()
        found = binary_cross_entropy_with_logits(slope() * (values - mean) / spread + fitted[1], targets)
        found.backward()
        return found

    search.step(loss)
    weight = slope() / spread
    return weight.item(), (fitted[1] - weight * mean).item()


def _values(model: RewardModel, plan: TreePlan) -> list[Sequence[list[float]]]:
    """Each trace's, without the reference and with it."""
    reference, own = model.reference_logprobs(plan), model.backbone(plan, logprobs=True)[1].steps
    lengths = plan.step_lengths()
    ways = [iter(step_values(own - reference * way, lengths, way).tolist()) for way in (False, True)]
    return [[list(islice(way, len(steps))) for way in ways] for steps in plan.steps]
