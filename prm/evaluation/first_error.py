"""Finding a trace's first wrong step, measured as ProcessBench does."""

from collections.abc import Sequence

import numpy as np

from prm.results import Result


class FirstErrorMetrics(Result):
    """`f1` is the harmonic mean of the two accuracies. A figure with no traces under it is None."""

    f1: float | None
    flawed_accuracy: float | None
    clean_accuracy: float | None
    flawed: int
    clean: int
    skipped: int = 0  # with an unlabelled step before any wrong one


def first_error_metrics(predicted: Sequence[int | None], true: Sequence[int | None]) -> FirstErrorMetrics:
    pairs = list(zip(predicted, true, strict=True))
    flawed = [guess == truth for guess, truth in pairs if truth is not None]
    clean = [guess is None for guess, truth in pairs if truth is None]
    on_flawed = sum(flawed) / len(flawed) if flawed else None
    on_clean = sum(clean) / len(clean) if clean else None
    return FirstErrorMetrics(
        f1=None if on_flawed is None or on_clean is None else harmonic_mean(on_flawed, on_clean),
        flawed_accuracy=on_flawed,
        clean_accuracy=on_clean,
        flawed=len(flawed),
        clean=len(clean),
    )


def hit_range(scores: Sequence[float], truth: int | None) -> tuple[float, float]:
    """A trace is judged rightly by the thresholds above the first number, and up to the second."""
    return 0.0 if truth is None else scores[truth], min(scores[:truth], default=1.0)


def fit_threshold(scores: Sequence[Sequence[float]], true: Sequence[int | None]) -> float | None:
    low, high = np.array(list(map(hit_range, scores, true))).reshape(-1, 2).T
    return best_threshold(low, high, np.array([truth is None for truth in true], dtype=bool))


def best_threshold(low: np.ndarray, high: np.ndarray, clean: np.ndarray) -> float | None:
    """The threshold with the best F1, or None if no threshold gets both a flawed and a clean trace right."""
    possible = low < high
    if not ((possible & clean).any() and (possible & ~clean).any()):
        return None
    ends = np.unique(np.concatenate([low[possible], high[possible]]))

    def accuracy(side: np.ndarray) -> np.ndarray:
        """Just above each end."""
        begun, over = (np.sort(edge[possible & side]).searchsorted(ends, "right") for edge in (low, high))
        return (begun - over) / side.sum()

    a, b = accuracy(~clean), accuracy(clean)
    best = int((f1 := 2 * a * b / (a + b).clip(min=1e-12)).argmax())
    return (float(ends[best]) + float(ends[best + 1])) / 2 if f1[best] else None


def passing_threshold(scores: Sequence[Sequence[float]], share: float) -> float:
    """The threshold at which this share of the traces has no step below it."""
    lowest = [*sorted(map(min, scores)), 1.0]
    failing = round((1 - share) * len(scores))
    return (lowest[max(0, failing - 1)] + lowest[failing]) / 2


def harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0
