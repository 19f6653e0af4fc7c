"""Choosing among candidates by the PRM, beside the ways that need no PRM."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Self

import numpy as np
from pydantic import Field

from prm.errors import InputError
from prm.results import Result
from prm.scoring import AGGREGATES, Failed, Scored, reward, smaller_sizes
from prm.settings import derive_seed
from prm.stats import Draws, Interval, bootstrap, middle

# For each problem and size of pool; where there are no more than this, all are used.
SUBSETS = 70
# The bootstrap draws from at most so many problems.
SAMPLE_PROBLEMS = 20_000


@dataclass(frozen=True)
class Candidate:
    credit: float  # 1 if it is correct
    answer: str | None  # equal answers are spelled alike; with none it has no vote
    scores: Sequence[float] | None  # None if it could not be scored
    logprob: float | None = None
    end: float | None = None

    @classmethod
    def of(
        cls, credit: float, answer: str | None, result: Scored | Failed, logprob: float | None = None
    ) -> Self:
        scores, end = (result.scores, result.end) if isinstance(result, Scored) else (None, None)
        return cls(credit, answer, scores, logprob, end)


class PoolReport(Result):
    """The share of problems solved by each way of choosing. A tie counts as a choice at random."""

    problems: int
    n: int  # the largest pool
    accuracy: dict[str, float]
    intervals: dict[str, Interval]
    curve: dict[int, dict[str, float]]  # the same, from so many of each problem's candidates
    unanswered: int  # candidates with no readable answer
    unscored: int  # candidates that the PRM cannot choose; a problem with no other is its miss
    undecided: int = 0  # candidates that solve nothing, since the verifier could not judge them
    draws: Draws = Field(exclude=True, repr=False)


class PoolFigures:
    """Takes one problem's candidates after another's. With very many, they must come in a random order."""

    def __init__(self, likelihood: bool = False) -> None:
        self._likelihood, self._ways = likelihood, list[str]()
        # Sums over the problems: from a part of their candidates, by its size; and from all, by their number.
        self._parts: dict[int, np.ndarray] = {}
        self._wholes: dict[int, np.ndarray] = {}
        self._sample: list[np.ndarray] = []
        self._problems = self._candidates = self._unanswered = self._unscored = self.undecided = 0

    def add(self, pool: Sequence[Candidate]) -> None:
        for size in [*smaller_sizes(len(pool)), len(pool)]:
            solved = _solved(pool, size, self._likelihood)
            sums, row = self._parts if size < len(pool) else self._wholes, np.array(list(solved.values()))
            sums[size] = sums.get(size, 0) + row
        self._ways, self._problems = list(solved), self._problems + 1
        self._sample += [row] if len(self._sample) < SAMPLE_PROBLEMS else []
        self._candidates += len(pool)
        self._unanswered += sum(candidate.answer is None for candidate in pool)
        self._unscored += sum(not candidate.scores for candidate in pool)

    def report(self) -> PoolReport:
        if self._unanswered < self._unscored == self._candidates:
            raise InputError(
                "No candidate could be scored. Run `prm score` on the data to see each one's error."
            )
        n, table, curve = max(self._wholes), np.array(self._sample), {}
        for size in [*smaller_sizes(n), n]:
            total = sum(
                (row for count, row in self._wholes.items() if count <= size), self._parts.get(size, 0)
            )
            curve[size] = dict(zip(self._ways, np.divide(total, self._problems).tolist(), strict=True))

        def measure(drawn: np.ndarray) -> dict[str, float]:
            return dict(zip(self._ways, drawn @ table / len(table), strict=True))

        draws = bootstrap(measure, len(table), curve[n], len(table) / self._problems)
        return PoolReport(
            problems=self._problems,
            n=n,
            accuracy=curve[n],
            intervals=middle(draws),
            draws=draws,
            undecided=self.undecided,
            curve=curve,
            unanswered=self._unanswered,
            unscored=self._unscored,
        )


def evaluate_pools(pools: Sequence[Sequence[Candidate]]) -> PoolReport:
    figures = PoolFigures(any(candidate.logprob is not None for pool in pools for candidate in pool))
    for pool in pools:
        figures.add(pool)
    return figures.report()


def _solved(pool: Sequence[Candidate], size: int, likelihood: bool) -> dict[str, float]:
    """The chance that each way ends right, given `size` of the candidates."""
    subsets = _subsets(len(pool), min(size, len(pool)))
    right = np.array([candidate.credit for candidate in pool], dtype=float)
    voters: dict[str, list[int]] = defaultdict(list)
    for number, candidate in enumerate(pool):
        if candidate.answer is not None:
            voters[candidate.answer].append(number)
    ballots = np.zeros((len(pool), max(1, len(voters))))
    for column, members in enumerate(voters.values()):
        ballots[members, column] = 1
    answer_right = right @ ballots / ballots.sum(0).clip(min=1)

    def best(merits: Sequence[float | None]) -> float:
        values = np.array([-np.inf if merit is None else merit for merit in merits])
        return _top(np.where(subsets, values, -np.inf), right)

    def vote(weights: Sequence[float | None]) -> float:
        present = subsets & np.array([weight is not None for weight in weights])
        totals = (present * np.array([weight or 0 for weight in weights])) @ ballots
        return _top(np.where(present @ ballots > 0, totals, -np.inf), answer_right)

    ways = {"one_sample": float(right.mean()), "majority": vote([1] * len(pool))}
    if likelihood:
        ways["likelihood"] = best([candidate.logprob for candidate in pool])
    rewards = {
        name: [reward(c.scores, c.end, name) if c.scores else None for c in pool] for name in AGGREGATES
    }
    ways |= {f"best_{name}": best(values) for name, values in rewards.items()}
    ways |= {f"vote_{name}": vote(values) for name, values in rewards.items()}
    return ways | {"oracle": float((subsets * right).max(1).mean())}


def _top(merits: np.ndarray, right: np.ndarray) -> float:
    """`merits` is [subsets, options], with minus infinity for one that is not there."""
    winners = (merits == merits.max(1, keepdims=True)) & (merits > -np.inf)
    return float((winners @ right / winners.sum(1).clip(min=1)).mean())


@lru_cache(256)
def _subsets(total: int, size: int) -> np.ndarray:
    if math.comb(total, size) <= SUBSETS:
        return np.array([[i in chosen for i in range(total)] for chosen in combinations(range(total), size)])
    rng = np.random.default_rng(derive_seed(0, total, size))
    return rng.permuted(np.tile(np.arange(total) < size, (SUBSETS, 1)), axis=1)
