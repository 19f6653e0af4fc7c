"""Sampling whole solutions and judging them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from prm.errors import InputError
from prm.policies.base import Completion, Policy, Request
from prm.records import Problem, Trace
from prm.scoring import Item, Scored
from prm.settings import derive_seed
from prm.tasks import task_of
from prm.tasks.base import Outcome, Verdict, credit_of, outcome_of
from prm.tasks.verifier import Verifier
from prm.text import forms
from prm.text.steps import Span, SplitRule, step_spans

OUTCOMES: tuple[Outcome, ...] = ("correct", "wrong", "undecided", "cut_off")


@dataclass(frozen=True)
class Sample:
    """A whole solution. If it is a rollout, its completion's text includes the prefix."""

    problem: Problem
    completion: Completion
    verdict: Verdict | Outcome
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
    def answer_step(self) -> int:
        """The first step of the final answer. Where nothing marks the end of reasoning, it is the last."""
        start, last = forms.parse(self.completion.text).answer_start, max(0, len(self.spans) - 1)
        return min(sum(stop <= start for _, stop in self.spans), last) if start else last

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.verdict)

    @property
    def credit(self) -> float:
        return credit_of(self.verdict)

    @property
    def correct(self) -> bool:
        return self.outcome == "correct"

    @property
    def decided(self) -> bool:
        return self.outcome in ("correct", "wrong")

    @property
    def response(self) -> str:
        return task_of(self.problem).response(self.completion)

    @property
    def written(self) -> str:
        return self.completion.text

    @property
    def unanswered(self) -> bool:
        """It did not end, or has no answer that can be read. Either is the policy's own failure."""
        if self.problem.verifiable or self.outcome == "cut_off":
            return not self.decided
        return task_of(self.problem).vote_key(self.response) is None

    @property
    def item(self) -> Item:
        return Item(prompt=self.problem.prompt, steps=self.steps, finished=True)

    def judged(self, result: Scored) -> Scored:
        """The PRM's result for `item`, with what only the text shows."""
        return result if task_of(self.problem).answers(self.completion) else result.without_answer()

    def trace(self, **known: Any) -> Trace:
        return Trace.of(self.problem, segments=self.steps, **known)

    def text_only(self) -> Self:
        return replace(self, completion=self.completion.text_only())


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
        requests = [
            replace(request, prefix=request.prefix or problem.prefill or "")
            for problem, request in zip(problems, requests, strict=True)
        ]
        groups = self.policy.generate(requests, done)
        whole = [
            (problem, replace(completion, text=request.prefix + completion.text))
            for problem, request, group in zip(problems, requests, groups, strict=True)
            for completion in group
        ]
        samples = iter(self._judged(whole))
        return [[next(samples) for _ in group] for group in groups]

    def adopt(self, solutions: Sequence[Trace]) -> list[Sample]:
        """Judge solutions that were written elsewhere."""
        texts = [self._written(solution) for solution in solutions]
        samples = self._judged(
            [(one.problem, Completion(text, "stop")) for one, (text, _) in zip(solutions, texts, strict=True)]
        )
        return [replace(sample, given=spans) for sample, (_, spans) in zip(samples, texts, strict=True)]

    def require_repeatable(self, sample: Sample) -> None:
        """Refuses if a rollout could not go on from just where this sample was. Text always can."""

    def _written(self, solution: Trace) -> tuple[str, list[Span] | None]:
        """Given steps as the policy would write them."""
        if solution.steps != solution.segments:
            raise InputError(
                "A trace has context between its steps, such as a tool's output, so its rollouts need an "
                "`environment=`."
            )
        if not solution.steps:
            return solution.response or "", None
        slots = ["\0"] * len(solution.steps)
        count = solution.reasoning_steps
        frame = task_of(solution).write(slots[:count], slots[count:], self.split)
        text, *between = frame.split("\0")
        spans = []
        for step, after in zip(solution.steps, between, strict=True):
            spans.append((len(text), len(text) + len(step)))
            text += step + after
        return text, spans

    def _judged(self, completions: Sequence[tuple[Problem, Completion]]) -> list[Sample]:
        outcomes = judge(self.verifier, completions)
        return [
            Sample(*pair, outcome, self.split) for pair, outcome in zip(completions, outcomes, strict=True)
        ]


def judge(verifier: Verifier, completions: Sequence[tuple[Problem, Completion]]) -> list[Verdict | Outcome]:
    def text(problem: Problem, one: Completion) -> str:
        if one.finish_reason != "stop" or one.thinking or not problem.verifiable:
            return ""
        return task_of(problem).response(one)

    texts = [(problem, text(problem, one)) for problem, one in completions]
    return [
        verdict if one.finish_reason == "stop" else "cut_off"
        for (_, one), verdict in zip(completions, verifier.grade(texts), strict=True)
    ]


def count_outcomes(outcomes: Iterable[Outcome]) -> dict[str, int]:
    counts = Counter(outcomes)
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def accuracy(groups: Sequence[Sequence[Sample]]) -> float:
    """The mean credit of all samples: without partial credit, the share that are correct."""
    return sum(sample.credit for group in groups for sample in group) / sum(map(len, groups))
