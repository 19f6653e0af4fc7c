"""Step scores against step labels: first errors, ranking and calibration, beside length alone."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from pydantic import BaseModel

from prm.data.records import Trace, prompt_text
from prm.errors import InputError
from prm.evaluation.bootstrap import Interval, intervals
from prm.evaluation.first_error import FirstErrorMetrics, first_error_metrics, fit_threshold, harmonic_mean
from prm.scoring import Failed, Scored, first_below

BINS = 10
EXAMPLES = 6


class Bin(BaseModel):
    score: float  # the mean
    right: float  # the share of steps labelled right
    steps: int


class Example(BaseModel):
    prompt: str
    steps: list[str]
    scores: list[float]
    predicted: int | None  # first errors
    true: int | None


class StepReport(FirstErrorMetrics):
    """`f1` is at the checkpoint's threshold. The best F1s pick theirs on these traces, and so flatter."""

    best_f1: float | None
    best_threshold: float | None
    auroc: float | None
    calibration_error: float | None
    length_best_f1: float | None
    length_auroc: float | None
    steps: int  # labelled, up to each trace's first error
    unscored: int  # of the skipped traces, those that the model could not score
    intervals: dict[str, Interval]
    calibration: list[Bin]
    examples: list[Example]


class StepRanking:
    """Scores sorted once, for many weightings."""

    def __init__(self, scores: np.ndarray, right: np.ndarray) -> None:
        self._ranks, self._right = np.unique(scores, return_inverse=True)[1], right

    def auroc(self, weights: np.ndarray) -> float | None:
        """The chance that a right step outscores a wrong one; a tie counts half."""
        right, wrong = (np.bincount(self._ranks, weights * side) for side in (self._right, 1 - self._right))
        pairs = right.sum() * wrong.sum()
        return float(right @ (wrong.cumsum() - wrong / 2) / pairs) if pairs else None


def auroc(scores: np.ndarray, right: np.ndarray) -> float | None:
    return StepRanking(scores, right).auroc(np.ones(len(scores)))


def evaluate_steps(traces: Sequence[Trace], results: Sequence[Scored | Failed]) -> StepReport:
    scored = [
        (trace, result) for trace, result in zip(traces, results, strict=True) if isinstance(result, Scored)
    ]
    problems: dict[str, int] = {}
    rows, known, owners = [], [], []
    for trace, result in scored:
        prompt = prompt_text(trace.prompt)
        owner = problems.setdefault(prompt, len(problems))
        for step, label, score in zip(trace.completions, trace.labels, result.scores, strict=True):
            if label is not None:
                rows.append((owner, label, score, _by_length(step)))
            if label is False:
                break
        if (truth := trace.first_error) != "unknown":
            steps, guess = trace.completions, result.first_error
            known.append(
                Example(prompt=prompt, steps=steps, scores=result.scores, predicted=guess, true=truth)
            )
            owners.append(owner)
    if not rows:
        cause = next((f" {result.error.message}" for result in results if isinstance(result, Failed)), "")
        raise InputError(f"No labelled step could be scored.{cause}")

    step_owners, right, scores, lengths = np.array(rows, dtype=float).T
    rankings = StepRanking(scores, right), StepRanking(lengths, right)
    bins = np.minimum(scores * BINS, BINS - 1).astype(int)
    true, predicted = [one.true for one in known], [one.predicted for one in known]
    threshold, best = _at_best_threshold([one.scores for one in known], true)
    _, by_length = _at_best_threshold([list(map(_by_length, one.steps)) for one in known], true)
    clean = np.array([truth is None for truth in true], dtype=float)
    hits = [
        np.array([a == b for a, b in zip(way, true, strict=True)], float)
        for way in (predicted, best, by_length)
    ]

    def measure(drawn: np.ndarray) -> dict[str, float | None]:
        steps, whole = drawn[step_owners.astype(int)], drawn[owners]
        sides = [[_share(hit, whole * side) for side in (1 - clean, clean)] for hit in hits]
        f1, best_f1, length_f1 = (None if a is None or b is None else harmonic_mean(a, b) for a, b in sides)
        gaps = np.abs(np.bincount(bins, steps * (scores - right))).sum()
        return {
            "f1": f1,
            "flawed_accuracy": sides[0][0],
            "clean_accuracy": sides[0][1],
            "best_f1": best_f1,
            "length_best_f1": length_f1,
            "auroc": rankings[0].auroc(steps),
            "length_auroc": rankings[1].auroc(steps),
            "calibration_error": float(gaps / steps.sum()) if steps.sum() else None,
        }

    return StepReport.model_validate(
        first_error_metrics(predicted, true).model_dump()
        | measure(np.ones(len(problems)))
        | {
            "skipped": len(traces) - len(known),
            "unscored": len(traces) - len(scored),
            "best_threshold": threshold,
            "steps": len(rows),
            "intervals": intervals(measure, len(problems)),
            "calibration": [
                Bin(
                    score=scores[bins == b].mean(),
                    right=right[bins == b].mean(),
                    steps=int((bins == b).sum()),
                )
                for b in np.unique(bins)
            ],
            "examples": _examples(known),
        }
    )


def _by_length(step: str) -> float:
    """The baseline's score: the longer, the more suspect."""
    return 1 / (2 + len(step))


def _at_best_threshold(
    scores: list[list[float]], true: list[int | None]
) -> tuple[float | None, list[int | None]]:
    threshold = fit_threshold(scores, true)
    return threshold, [first_below(steps, threshold or 0) for steps in scores]


def _share(hits: np.ndarray, weights: np.ndarray) -> float | None:
    return float(hits @ weights / weights.sum()) if weights.sum() else None


def _examples(known: list[Example]) -> list[Example]:
    """Hits and misses, flawed and clean, in turn."""
    kinds: dict[tuple[bool, bool], list[Example]] = {}
    for one in known:
        kinds.setdefault((one.predicted != one.true, one.true is None), []).append(one)
    turns = zip_longest(*(kinds[kind][:EXAMPLES] for kind in sorted(kinds)))
    return [one for turn in turns for one in turn if one][:EXAMPLES]
