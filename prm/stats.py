"""Intervals and AUROC. A bootstrap draws problems, since the traces of one problem are not independent."""

import math
from collections.abc import Callable, Mapping

import numpy as np

RESAMPLES = 1000

Interval = tuple[float, float]


# Each figure in each draw; NaN where a draw has nothing to measure.
Draws = dict[str, list[float]]
Measure = Callable[[np.ndarray], Mapping[str, float | None]]


def bootstrap(
    measure: Measure, problems: int, whole: Mapping[str, float | None] | None = None, share: float = 1
) -> Draws:
    """`measure` is given how often each problem was drawn. The same number of problems gives the same draws.

    If they are only this share of all, the draws move to the figures of the `whole`, and shrink to suit it.
    """
    rng, draws = np.random.default_rng(0), dict[str, list[float]]()
    for _ in range(RESAMPLES if problems > 1 else 0):
        for name, value in measure(
            np.bincount(rng.integers(problems, size=problems), minlength=problems)
        ).items():
            draws.setdefault(name, []).append(math.nan if value is None else value)
    for name, own in measure(np.ones(problems)).items() if whole and draws else ():
        shifted = np.array(whole and whole[name], float) + (draws[name] - np.array(own, float)) * share**0.5
        draws[name] = shifted.clip(0, 1).tolist()
    return draws


def middle(draws: Draws) -> dict[str, Interval]:
    """The middle 95% of each figure."""
    known = {name: values for name, values in draws.items() if not np.isnan(values).all()}
    return {name: tuple(np.nanquantile(values, [0.025, 0.975]).tolist()) for name, values in known.items()}


def intervals(measure: Measure, problems: int) -> dict[str, Interval]:
    return middle(bootstrap(measure, problems))


def wilson(hits: float, total: int) -> Interval | None:
    """The 95% interval of a share. Unlike a bootstrap's, it has width at 0 and at 1."""
    if not total:
        return None
    z = 1.96
    middle, half = hits + z**2 / 2, z * (hits * (total - hits) / total + z**2 / 4) ** 0.5
    return max(0.0, (middle - half) / (total + z**2)), min(1.0, (middle + half) / (total + z**2))


_SLICE = 2**20


def auroc(scores: np.ndarray, right: np.ndarray) -> float | None:
    """The chance that a right step outscores a wrong one; a tie counts half. It copies the scores once."""
    good, wrong = scores[right > 0], scores[right == 0]
    if not (len(good) and len(wrong)):
        return None
    good.sort()
    wrong.sort()
    halves = sum(
        int(wrong.searchsorted(part, "left").sum() + wrong.searchsorted(part, "right").sum())
        for part in np.array_split(good, len(good) // _SLICE + 1)
    )
    return halves / (2 * len(good) * len(wrong))


class StepRanking:
    """Scores sorted once, for the many weightings of a bootstrap."""

    def __init__(self, scores: np.ndarray, right: np.ndarray) -> None:
        self._ranks, self._right = np.unique(scores, return_inverse=True)[1], right

    def auroc(self, weights: np.ndarray) -> float | None:
        right, wrong = (np.bincount(self._ranks, weights * side) for side in (self._right, 1 - self._right))
        pairs = right.sum() * wrong.sum()
        return float(right @ (wrong.cumsum() - wrong / 2) / pairs) if pairs else None
