"""Intervals from drawing problems again, since the traces of one problem are not independent."""

from collections.abc import Callable, Mapping

import numpy as np

RESAMPLES = 1000

Interval = tuple[float, float]


def intervals(
    measure: Callable[[np.ndarray], Mapping[str, float | None]], problems: int
) -> dict[str, Interval]:
    """The middle 95% of each figure. `measure` is given how often each problem was drawn."""
    if problems < 2:
        return {}
    rng = np.random.default_rng(0)
    drawn: dict[str, list[float]] = {}
    for _ in range(RESAMPLES):
        for name, value in measure(
            np.bincount(rng.integers(problems, size=problems), minlength=problems)
        ).items():
            if value is not None:
                drawn.setdefault(name, []).append(value)
    return {name: tuple(np.quantile(values, [0.025, 0.975]).tolist()) for name, values in drawn.items()}


def narrowed(
    spread: Mapping[str, Interval],
    sampled: Mapping[str, float | None],
    whole: Mapping[str, float | None],
    share: float,
) -> dict[str, Interval]:
    """The intervals of a sample that has this share of the problems, as those of the whole.

    They move from the sample's figures to the whole's, and shrink with the root of the share.
    """
    found = {}
    for name, edges in spread.items():
        if (theirs := sampled[name]) is not None and (ours := whole[name]) is not None:
            low, high = (min(1.0, max(0.0, ours + (edge - theirs) * share**0.5)) for edge in edges)
            found[name] = low, high
    return found


def wilson(hits: float, total: int) -> Interval | None:
    """The 95% interval of a share. Unlike a bootstrap's, it has width at 0 and at 1."""
    if not total:
        return None
    z = 1.96
    middle, half = hits + z**2 / 2, z * (hits * (total - hits) / total + z**2 / 4) ** 0.5
    return max(0.0, (middle - half) / (total + z**2)), min(1.0, (middle + half) / (total + z**2))


_SLICE = 2**20


def auroc(scores: np.ndarray, right: np.ndarray) -> float | None:
    """It needs no more memory than one copy of the scores."""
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
