"""Step scores against step labels: first errors, ranking and calibration, beside length alone."""

import math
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
    # Of the policy's own log-probability of each step, where that is known.
    likelihood_best_f1: float | None = None
    likelihood_auroc: float | None = None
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


def evaluate_steps(
    traces: Sequence[Trace], results: Sequence[Scored | Failed], logprobs: Sequence[Sequence[float]] = ()
) -> StepReport:
    """`logprobs` are the policy's, of each step of each trace."""
    baselines = {"length": [list(map(_by_length, trace.completions)) for trace in traces]}
    if logprobs:
        baselines["likelihood"] = [list(map(math.exp, steps)) for steps in logprobs]
    scored = [(number, result) for number, result in enumerate(results) if isinstance(result, Scored)]
    problems: dict[str, int] = {}
    rows, known, owners, told = [], [], [], []
    for number, result in scored:
        trace = traces[number]
        prompt = prompt_text(trace.prompt)
        owner = problems.setdefault(prompt, len(problems))
        others = (table[number] for table in baselines.values())
        for label, *values in zip(trace.labels, result.scores, *others, strict=True):
            if label is not None:
                rows.append((owner, label, *values))
            if label is False:
                break
        if (truth := trace.first_error) != "unknown":
            steps, guess = trace.completions, result.first_error
            known.append(
                Example(prompt=prompt, steps=steps, scores=result.scores, predicted=guess, true=truth)
            )
            owners.append(owner)
            told.append(number)
    if not rows:
        cause = next((f" {result.error.message}" for result in results if isinstance(result, Failed)), "")
        raise InputError(f"No labelled step could be scored.{cause}")

    step_owners, right, scores, *columns = np.array(rows, dtype=float).T
    prefixes = ["", *(f"{name}_" for name in baselines)]
    rankings = [StepRanking(column, right) for column in (scores, *columns)]
    bins = np.minimum(scores * BINS, BINS - 1).astype(int)
    true, predicted = [one.true for one in known], [one.predicted for one in known]
    threshold, best = _at_best_threshold([one.scores for one in known], true)
    rivals = [_at_best_threshold([table[number] for number in told], true)[1] for table in baselines.values()]
    clean = np.array([truth is None for truth in true], dtype=float)
    hits = [
        np.array([a == b for a, b in zip(way, true, strict=True)], float)
        for way in (predicted, best, *rivals)
    ]

    def measure(drawn: np.ndarray) -> dict[str, float | None]:
        steps, whole = drawn[step_owners.astype(int)], drawn[owners]
        sides = [[_share(hit, whole * side) for side in (1 - clean, clean)] for hit in hits]
        f1, *best_f1s = (None if a is None or b is None else harmonic_mean(a, b) for a, b in sides)
        gaps = np.abs(np.bincount(bins, steps * (scores - right))).sum()
        return {
            "f1": f1,
            "flawed_accuracy": sides[0][0],
            "clean_accuracy": sides[0][1],
            **{f"{prefix}best_f1": value for prefix, value in zip(prefixes, best_f1s, strict=True)},
            **{f"{prefix}auroc": one.auroc(steps) for prefix, one in zip(prefixes, rankings, strict=True)},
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
