"""Sampling whole solutions and judging them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from prm.data.records import Problem
from prm.data.steps import SEPARATORS, SplitRule, split_steps
from prm.policies.base import Completion, Policy, Request
from prm.scoring import Item
from prm.settings import derive_seed
from prm.verifiers.base import Verdict, Verifier

Outcome = Verdict | Literal["cut_off"]
OUTCOMES: tuple[Outcome, ...] = ("correct", "wrong", "undecided", "cut_off")


@dataclass(frozen=True)
class Sample:
    problem: Problem
    completion: Completion
    steps: list[str]
    outcome: Outcome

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
        return [
            [Sample(problem, c, split_steps(c.text, self.split), self.judge(problem, c)) for c in completions]
            for problem, completions in zip(problems, self.policy.generate(requests, done), strict=True)
        ]

    def adopt(self, problem: Problem, solution: Item) -> Sample:
        """Judge a solution that was written elsewhere."""
        text = solution.response or SEPARATORS[self.split].join(solution.steps or [])
        completion = Completion(text, "stop")
        return Sample(
            problem,
            completion,
            solution.steps or split_steps(text, self.split),
            self.judge(problem, completion),
        )

    def judge(self, problem: Problem, completion: Completion, prefix: str = "") -> Outcome:
        if completion.finish_reason == "length":
            return "cut_off"
        response = prefix + completion.text
        return self.verifier(problem, response) if response.strip() else "undecided"


def count_outcomes(outcomes: Iterable[Outcome]) -> dict[str, int]:
    counts = Counter(outcomes)
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def accuracy(groups: Sequence[Sequence[Sample]]) -> float:
    """The share of all samples that were verified correct."""
    return sum(sample.correct for group in groups for sample in group) / sum(map(len, groups))
