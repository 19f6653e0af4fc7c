"""Logistic regression on stored features, checked on problems that it was not fitted to."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from prm.model.heads.probe import MEASURES

FOLDS = 5
# Of the squared weights on a standardised state, beside the mean loss. The few measures go nearly free.
PENALTIES = 3.0, 0.3, 0.03, 0.003
_OF_MEASURES = 1e-3


@dataclass(frozen=True)
class Rows:
    features: Tensor
    targets: Tensor
    weights: Tensor
    folds: Tensor  # by problem


@dataclass(frozen=True)
class Validated:
    penalty: float
    loss: float
    logits: Tensor  # of each row, by the fit that did not see its problem


def fit(rows: Rows, penalty: float, chosen: Tensor | slice = slice(None)) -> Tensor:
    """The weights for the features as they are, and last the bias."""
    features, targets, weights = rows.features[chosen], rows.targets[chosen], rows.weights[chosen]
    mean, spread = features.mean(0), features.std(0, correction=0).clamp(min=1e-3)
    features = (features - mean).div_(spread)
    # The weights are scaled by their penalties, or the optimiser would crawl.
    scale = torch.tensor([penalty] * (len(mean) - MEASURES) + [_OF_MEASURES] * MEASURES).to(features)
    unit = (scale + 0.1).rsqrt()
    free = torch.zeros(len(mean) + 1).to(features).requires_grad_()
    optimiser = torch.optim.LBFGS([free], max_iter=100, tolerance_change=1e-7, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        weight = free[:-1] * unit
        each = binary_cross_entropy_with_logits(features @ weight + free[-1], targets, reduction="none")
        value = each @ weights / weights.sum() + scale @ weight.square()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    weight = free.detach()[:-1] * unit / spread
    return torch.cat([weight, free.detach()[-1:] - weight @ mean])


def applied(weight: Tensor, features: Tensor) -> Tensor:
    return features @ weight[:-1] + weight[-1]


def validate(rows: Rows) -> Validated:
    """With the best penalty. They are tried from the strongest, until the loss rises."""
    best = None
    for penalty in PENALTIES:
        logits = torch.zeros_like(rows.targets)
        for fold in rows.folds.unique() if len(rows.folds.unique()) > 1 else ():
            held = rows.folds == fold
            logits[held] = applied(fit(rows, penalty, ~held), rows.features[held])
        each = binary_cross_entropy_with_logits(logits, rows.targets, reduction="none")
        found = Validated(penalty, float(each @ rows.weights / rows.weights.sum()), logits)
        if best and best.loss <= found.loss:
            break
        best = found
    assert best
    return best
