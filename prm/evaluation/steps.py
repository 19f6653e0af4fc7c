"""Step scores against step labels: first errors, ranking and calibration, beside length alone."""

import math
from array import array
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from prm.errors import InputError
from prm.evaluation.first_error import FirstErrorMetrics, best_threshold, harmonic_mean, hit_range
from prm.records import Trace, is_step
from prm.scoring import Failed, Scored
from prm.stats import Draws, Interval, StepRanking, auroc, bootstrap, middle
from prm.text.messages import Message, Note, prompt_text

BINS = 10
EXAMPLES = 6
# The bootstrap draws from at most about so many steps, and from so many traces of one problem.
SAMPLE_STEPS, SAMPLE_TRACES = 100_000, 256
_SLICE = 2**20


class Bin(BaseModel):
    score: float  # the mean
    right: float  # the share of steps labelled right
    steps: int


class Example(BaseModel):
    prompt: str
    steps: list[str]
    context: list[str] = []  # for each step, the messages that follow it and are not scored
    scores: list[float]
    predicted: int | None  # first errors
    true: int | None = None
    critique: Note = None

    @classmethod
    def of(cls, trace: Trace, result: Scored, true: int | None = None) -> Self:
        steps = trace.steps or [trace.text[start:stop] for start, stop in result.spans or ()]
        found = {"scores": result.scores, "predicted": result.first_error, "critique": result.critique}
        context: list[list[str]] = [[]]
        for one in trace.segments:
            if is_step(one):
                context.append([])
            elif isinstance(one, Message):
                context[-1].append(one.entry)
        prompt = "\n".join([prompt_text(trace.prompt), *context[0]])
        shown = {"prompt": prompt, "steps": steps, "context": list(map("\n".join, context[1:]))}
        return cls.model_validate(found | shown | {"true": true})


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
    unscored: int  # traces that the model could not score; each is a miss in every figure
    intervals: dict[str, Interval]
    calibration: list[Bin]
    examples: list[Example] = Field(exclude=True, repr=False)
    draws: Draws = Field(exclude=True, repr=False)

    def with_examples(self) -> dict[str, Any]:
        """For a report."""
        return self.model_dump(mode="json") | {"examples": [one.model_dump() for one in self.examples]}


class _Table:
    """Only numbers: a few bytes for each step and each trace. `ways` are the PRM, and then its baselines."""

    def __init__(self, ways: Sequence[str]) -> None:
        self.ways, self.right, self.scores = ways, array("b"), [array("f") for _ in ways]
        self.traces = array("f")  # whether it is clean, whether it was judged rightly, and each `hit_range`

    def add(self, labels: list[bool], scores: list[list[float]], trace: list[float]) -> None:
        self.right.extend(labels)
        self.traces.extend(trace)
        for column, values in zip(self.scores, scores, strict=True):
            column.extend(values)

    def thresholds(self) -> list[float | None]:
        clean, _, *ends = self._traces()
        return [best_threshold(ends[2 * way], ends[2 * way + 1], clean > 0) for way in range(len(self.ways))]

    def f1s(self, thresholds: list[float | None], weights: np.ndarray | float) -> dict[str, float | None]:
        clean, hits, *ends = self._traces()

        def figures(hits: np.ndarray) -> tuple[float | None, ...]:
            a, b = (_share(hits, side * weights) for side in (1 - clean, clean))
            return None if a is None or b is None else harmonic_mean(a, b), a, b

        found = dict(zip(("f1", "flawed_accuracy", "clean_accuracy"), figures(hits), strict=True))
        for way, threshold, low, high in zip(self.ways, thresholds, ends[::2], ends[1::2], strict=True):
            at = np.float64(threshold or 0)
            found[f"{way}best_f1"] = figures((low < at) & (at <= high))[0]
        return found

    def bins(self, weights: np.ndarray | None = None) -> np.ndarray:
        """[3, BINS]: each bin's steps, and the sums of their scores and of their labels."""
        totals = np.zeros((3, BINS))
        for start in range(0, len(self.right), _SLICE):
            part = slice(start, start + _SLICE)
            scores, right = np.asarray(self.scores[0])[part], np.asarray(self.right)[part]
            bins = np.minimum(scores * BINS, BINS - 1).astype(int)
            each = np.ones(len(bins)) if weights is None else weights[part]
            totals += [np.bincount(bins, each * values, BINS) for values in (1, scores, right)]
        return totals

    def _traces(self) -> np.ndarray:
        return np.asarray(self.traces).reshape(-1, 2 + 2 * len(self.ways)).T


class StepFigures:
    """Takes one problem's traces after another's. With very many, problems must come in a random order."""

    def __init__(self, likelihood: bool = False) -> None:
        ways = ["", "length_", *["likelihood_"] * likelihood]
        self._whole, self._sample = _Table(ways), _Table(ways)
        self._step_owners, self._trace_owners = array("i"), array("i")  # the sample's problems
        self._examples: dict[tuple[bool, bool], list[Example]] = {}
        self._prompt: str | None = None
        self._problems = self._sampled = self._room = self._skipped = self._unscored = self.traces = 0
        self._failure = ""

    def add(self, trace: Trace, result: Scored | Failed, logprobs: Sequence[float] | None = None) -> None:
        """`logprobs` are the policy's, of each step."""
        if (prompt := prompt_text(trace.posed)) != self._prompt:
            self._prompt, self._problems = prompt, self._problems + 1
            self._room = SAMPLE_TRACES if len(self._step_owners) < SAMPLE_STEPS else 0
            self._sampled += bool(self._room)
        truth, self.traces = trace.first_error, self.traces + 1
        if isinstance(result, Failed):  # every step gets the score that is furthest from its label
            self._unscored, self._failure = self._unscored + 1, result.error.message
        ways = [
            result.scores if isinstance(result, Scored) else [float(not label) for label in trace.labels],
            [1 / (2 + len(step)) for step in trace.steps],  # the longer, the more suspect
            *([] if logprobs is None else [list(map(math.exp, logprobs))]),
        ]
        last = trace.labels.index(False) + 1 if False in trace.labels else len(trace.labels)
        steps = [step for step in range(last) if trace.labels[step] is not None]
        row: list[float] = []
        if truth == "unknown":
            self._skipped += 1
        else:
            hit = isinstance(result, Scored) and result.first_error == truth
            row = [truth is None, hit, *(end for scores in ways for end in hit_range(scores, truth))]
            if (
                isinstance(result, Scored)
                and len(alike := self._examples.setdefault((not hit, truth is None), [])) < EXAMPLES
            ):
                alike.append(Example.of(trace, result, truth))
        columns = [bool(trace.labels[s]) for s in steps], [[way[s] for s in steps] for way in ways], row
        self._whole.add(*columns)
        if self._room:
            self._room -= 1
            self._sample.add(*columns)
            self._step_owners.extend([self._sampled - 1] * len(steps))
            self._trace_owners.extend([self._sampled - 1] * bool(row))

    def report(self) -> StepReport:
        whole, sample = self._whole, self._sample
        if self._unscored == self.traces or not whole.right:
            raise InputError(f"No labelled step could be scored. {self._failure}".strip())
        thresholds, bins = whole.thresholds(), whole.bins()
        figures = whole.f1s(thresholds, 1.0) | {"calibration_error": _calibration_error(bins)}
        for way, scores in zip(whole.ways, whole.scores, strict=True):
            figures[f"{way}auroc"] = auroc(np.asarray(scores), np.asarray(whole.right))
        rankings = [StepRanking(np.asarray(scores), np.asarray(sample.right)) for scores in sample.scores]

        def measure(drawn: np.ndarray) -> dict[str, float | None]:
            steps = drawn[np.asarray(self._step_owners)]
            return {
                **sample.f1s(thresholds, drawn[np.asarray(self._trace_owners)]),
                **{f"{way}auroc": one.auroc(steps) for way, one in zip(sample.ways, rankings, strict=True)},
                "calibration_error": _calibration_error(sample.bins(steps)),
            }

        draws = bootstrap(measure, self._sampled, figures, self._sampled / self._problems)
        clean = int(np.asarray(whole.traces)[:: 2 + 2 * len(whole.ways)].sum(dtype=float))
        # Hits and misses, flawed and clean, in turn.
        turns = zip_longest(*(self._examples[kind] for kind in sorted(self._examples)))
        return StepReport.model_validate(
            figures
            | {
                "flawed": self.traces - self._skipped - clean,
                "clean": clean,
                "skipped": self._skipped,
                "unscored": self._unscored,
                "best_threshold": thresholds[0],
                "steps": len(whole.right),
                "intervals": middle(draws),
                "draws": draws,
                "calibration": [Bin(score=s / n, right=r / n, steps=int(n)) for n, s, r in bins.T if n],
                "examples": [one for turn in turns for one in turn if one][:EXAMPLES],
            }
        )


def evaluate_steps(
    traces: Sequence[Trace], results: Sequence[Scored | Failed], logprobs: Sequence[Sequence[float]] = ()
) -> StepReport:
    """`logprobs` are the policy's, of each step of each trace."""
    figures, firsts = StepFigures(bool(logprobs)), dict[str, int]()
    places = [firsts.setdefault(prompt_text(trace.posed), n) for n, trace in enumerate(traces)]
    for n in sorted(range(len(traces)), key=places.__getitem__):
        figures.add(traces[n], results[n], logprobs[n] if logprobs else None)
    return figures.report()


def _calibration_error(bins: np.ndarray) -> float | None:
    steps, scores, right = bins
    return float(np.abs(scores - right).sum() / steps.sum()) if steps.sum() else None


def _share(hits: np.ndarray, weights: np.ndarray) -> float | None:
    total = weights.sum(dtype=float)
    return float((hits * weights).sum(dtype=float) / total) if total else None
