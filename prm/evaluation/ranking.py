"""AUROC: the chance that a right step outscores a wrong one. A tie counts half."""

import numpy as np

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
