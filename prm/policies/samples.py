"""Sampling whole solutions and judging them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from prm.data.records import Problem
from prm.data.steps import Span, SplitRule, join_steps, step_spans
from prm.policies.base import Completion, Policy, Request
from prm.scoring import Item
from prm.settings import derive_seed
from prm.verifiers.base import Verdict, Verifier, grade

Outcome = Verdict | Literal["cut_off"]
OUTCOMES: tuple[Outcome, ...] = ("correct", "wrong", "undecided", "cut_off")


@dataclass(frozen=True)
class Sample:
    """A whole solution. If it is a rollout, its completion's text includes the prefix."""

    problem: Problem
    completion: Completion
    outcome: Outcome
    split: SplitRule = "lines"
    given: Sequence[Span] | None = None  # its steps, if they were cut elsewhere

    @cached_property
    def spans(self) -> Sequence[Span]:
        return step_spans(self.completion.text, self.split) if self.given is None else self.given

    @property
    def steps(self) -> list[str]:
        return [self.completion.text[start:stop] for start, stop in self.spans]

    @cached_property
    def prefixes(self) -> list[str]:
        """The text as it was written, from its start to each step after the first."""
        return [self.completion.text[:start].rstrip(" \t") for start, _ in self.spans[1:]]

    @property
    def correct(self) -> bool:
        return self.outcome == "correct"

    @property
    def decided(self) -> bool:
        return self.outcome in ("correct", "wrong")

    @property
    def item(self) -> Item:
        return Item(prompt=self.problem.prompt, steps=self.steps)


@dataclass(frozen=True)
class Solver:
    """A policy, the verifier of its answers, and the rule that cuts its text into steps."""

    policy: Policy
    verifier: Verifier
    split: SplitRule

    def solve(
        self,
        problems: Sequence[Problem],
        n: int,
        seed: int,
        *,
        greedy: bool = False,
        done: Callable[[int], None] | None = None,
    ) -> list[list[Sample]]:
        """A group of `n` judged samples for each problem."""
        requests = [
            Request(problem.prompt, n=n, seed=derive_seed(seed, number), greedy=greedy)
            for number, problem in enumerate(problems)
        ]
        return self.sample(problems, requests, done)

    def sample(
        self,
        problems: Sequence[Problem],
        requests: Sequence[Request],
        done: Callable[[int], None] | None = None,
    ) -> list[list[Sample]]:
        """The judged completions of one request for each problem."""
        groups = self.policy.generate(requests, done)
        return [
            [self._judged(problem, replace(c, text=request.prefix + c.text)) for c in group]
            for problem, request, group in zip(problems, requests, groups, strict=True)
        ]

    def adopt(self, problem: Problem, solution: Item) -> Sample:
        """Judge a solution that was written elsewhere."""
        if solution.steps is None:
            return self._judged(problem, Completion(solution.response or "", "stop"))
        text, spans = "", []
        before = join_steps(["\0"], self.split).index("\0")
        for step in solution.steps:
            spans.append((len(text) + before, len(text) + before + len(step)))
            text += join_steps([step], self.split)
        return replace(self._judged(problem, Completion(text, "stop")), given=spans)

    def _judged(self, problem: Problem, completion: Completion) -> Sample:
        return Sample(problem, completion, judge(self.verifier, problem, completion), self.split)


def judge(verifier: Verifier, problem: Problem, completion: Completion) -> Outcome:
    if completion.finish_reason != "stop":
        return "cut_off"
    if completion.thinking or problem.answer is None:
        return "undecided"
    return grade(verifier, problem, completion.text)


def count_outcomes(outcomes: Iterable[Outcome]) -> dict[str, int]:
    counts = Counter(outcomes)
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def accuracy(groups: Sequence[Sequence[Sample]]) -> float:
    """The share of all samples that were verified correct."""
    return sum(sample.correct for group in groups for sample in group) / sum(map(len, groups))
