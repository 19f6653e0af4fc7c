"""Finding a trace's first wrong step, measured as ProcessBench does."""

from collections.abc import Sequence
from itertools import accumulate

from pydantic import BaseModel


class FirstErrorMetrics(BaseModel):
    """`f1` is the harmonic mean of the two accuracies. A figure with no traces under it is None."""

    f1: float | None
    flawed_accuracy: float | None
    clean_accuracy: float | None
    flawed: int
    clean: int
    skipped: int = 0  # not scorable, or with an unlabelled step before any wrong one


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


def fit_threshold(scores: Sequence[Sequence[float]], true: Sequence[int | None]) -> float | None:
    """The threshold with the best F1, or None if no threshold gets both a flawed and a clean trace right."""
    clean = sum(truth is None for truth in true)
    flawed = len(true) - clean
    # Each trace is judged rightly for thresholds in one interval (low, high]; sweep over the ends.
    events: dict[float, list[int]] = {}
    for steps, truth in zip(scores, true, strict=True):
        low = 0.0 if truth is None else steps[truth]
        high = min(steps[:truth], default=1.0)
        if low < high:
            events.setdefault(low, [0, 0])[truth is None] += 1
            events.setdefault(high, [0, 0])[truth is None] -= 1
    if not (clean and flawed and events):
        return None
    ends = sorted(events)
    on_flawed = accumulate(events[end][0] for end in ends)
    on_clean = accumulate(events[end][1] for end in ends)
    f1 = [harmonic_mean(a / flawed, b / clean) for a, b in zip(on_flawed, on_clean, strict=True)]
    best = max(range(len(f1)), key=f1.__getitem__)
    return (ends[best] + ends[best + 1]) / 2 if f1[best] else None


def passing_threshold(scores: Sequence[Sequence[float]], share: float) -> float:
    """The threshold at which this share of the traces has no step below it."""
    lowest = [*sorted(map(min, scores)), 1.0]
    failing = round((1 - share) * len(scores))
    return (lowest[max(0, failing - 1)] + lowest[failing]) / 2


def harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0
