"""From one group's rewards to an advantage for each step of each trace. All [traces][steps]."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean, pstdev

Rewards = Sequence[Sequence[float]]

# Scores that barely differ would otherwise have their noise scaled up to full-size advantages.
MIN_SPREAD = 0.05
DISCOUNT = 0.9
FINAL_OUTCOME_WEIGHT = 0.1


def outcome(rewards: Rewards, correct: Sequence[bool]) -> list[list[float]]:
    """Plain GRPO on the verifier. `rewards` gives only the shape."""
    return _to_every_step(rewards, _normalise([float(value) for value in correct]))


def blend(rewards: Rewards, correct: Sequence[bool], progress: float) -> list[list[float]]:
    """O1-CODER's mix. The outcome's weight falls linearly from 1 to 0.1 as `progress` goes from 0 to 1."""
    weight = 1 - (1 - FINAL_OUTCOME_WEIGHT) * progress
    returns = [
        weight * right + (1 - weight) * fmean(DISCOUNT**j * r for j, r in enumerate(steps, 1))
        for steps, right in zip(rewards, correct, strict=True)
    ]
    return _to_every_step(rewards, _normalise(returns))


def to_go(rewards: Rewards) -> list[list[float]]:
    """DeepSeekMath: normalise the group's step rewards together, then sum each with those after it."""
    normalised = iter(_normalise([reward for steps in rewards for reward in steps]))
    traces = [[next(normalised) for _ in steps] for steps in rewards]
    return [list(accumulate(reversed(steps)))[::-1] for steps in traces]


def _normalise(values: Sequence[float]) -> list[float]:
    if min(values) == max(values):
        return [0.0] * len(values)
    mean, spread = fmean(values), max(pstdev(values), MIN_SPREAD)
    return [(value - mean) / spread for value in values]


def _to_every_step(rewards: Rewards, values: Sequence[float]) -> list[list[float]]:
    return [[value] * len(steps) for steps, value in zip(rewards, values, strict=True)]
