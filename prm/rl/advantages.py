"""From one group's rewards to an advantage for each step of each trace. All [traces][steps]."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean, pstdev

Rewards = Sequence[Sequence[float]]

# Scores that barely differ would otherwise have their noise scaled up to full-size advantages.
MIN_SPREAD = 0.05
DISCOUNT = 0.9
SOFTNESS = 0.1
FINAL_OUTCOME_WEIGHT = 0.1


def outcome(rewards: Rewards, correct: Sequence[bool]) -> list[list[float]]:
    """Plain GRPO on the verifier. `rewards` gives only the shape."""
    return _to_every_step(rewards, _normalise([float(value) for value in correct]))


def last(rewards: Rewards) -> list[list[float]]:
    """GRPO on an outcome reward model, which scores a trace at its last step."""
    return _to_every_step(rewards, _normalise([steps[-1] for steps in rewards]))


def blend(rewards: Rewards, correct: Sequence[bool] | None, done: float) -> list[list[float]]:
    """O1-CODER's mix. The outcome's weight falls linearly from 1 to 0.1 as `done` goes from 0 to 1.

    Without verdicts it is 0.
    """
    weight = 1 - (1 - FINAL_OUTCOME_WEIGHT) * done if correct else 0
    returns = [
        weight * right + (1 - weight) * fmean(DISCOUNT**j * r for j, r in enumerate(steps, 1))
        for steps, right in zip(rewards, correct or [False] * len(rewards), strict=True)
    ]
    return _to_every_step(rewards, _normalise(returns))


def step(rewards: Rewards) -> list[list[float]]:
    """Normalise the group's step rewards together. Each step answers for itself alone."""
    normalised = iter(_normalise([reward for steps in rewards for reward in steps]))
    return [[next(normalised) for _ in steps] for steps in rewards]


def to_go(rewards: Rewards) -> list[list[float]]:
    """DeepSeekMath: as `step`, but each is summed with those after it."""
    return list(map(_sums_to_go, step(rewards)))


def minimum(rewards: Rewards) -> list[list[float]]:
    """PURE: a trace's return is close to its worst step's, so that filler steps earn nothing.

    A step gets its trace's lead over the others, times the weight that it and the later steps have in it.
    """
    returns, shares = [], []
    for steps in rewards:
        signed = [2 * reward - 1 for reward in steps]
        weights = [math.exp(-value / SOFTNESS) for value in signed]
        returns.append(fmean(signed, weights))
        remaining = _sums_to_go(weights)
        shares.append([weight / remaining[0] for weight in remaining])
    leads = [sum(own - other for other in returns) / max(1, len(returns) - 1) for own in returns]
    return [[lead * share for share in row] for lead, row in zip(leads, shares, strict=True)]


def _sums_to_go(values: Sequence[float]) -> list[float]:
    return list(accumulate(reversed(values)))[::-1]


def _normalise(values: Sequence[float]) -> list[float]:
    if min(values) == max(values):
        return [0.0] * len(values)
    mean, spread = fmean(values), max(pstdev(values), MIN_SPREAD)
    return [(value - mean) / spread for value in values]


def _to_every_step(rewards: Rewards, values: Sequence[float]) -> list[list[float]]:
    return [[value] * len(steps) for steps, value in zip(rewards, values, strict=True)]
