"""Choosing among candidates by the PRM, beside the ways that need no PRM."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from prm.errors import InputError
from prm.evaluation.bootstrap import Interval, intervals
from prm.scoring import AGGREGATES, reward
from prm.settings import derive_seed

# For each problem and size of pool; where there are no more than this, all are used.
SUBSETS = 70


@dataclass(frozen=True)
class Candidate:
    correct: bool
    answer: str | None  # equal answers are spelled alike; with none it has no vote
    scores: Sequence[float] | None  # None if it could not be scored
    logprob: float | None = None
    end: float | None = None


class PoolReport(BaseModel):
    """The share of problems solved by each way of choosing. A tie counts as a choice at random."""

    problems: int
    n: int  # the largest pool
    accuracy: dict[str, float]
    intervals: dict[str, Interval]
    curve: dict[int, dict[str, float]]  # the same, from so many of each problem's candidates
    unanswered: int  # candidates with no readable answer
    unscored: int  # candidates that the PRM cannot choose
    skipped: int  # problems left out of every figure, because none of their candidates could be scored


def evaluate_pools(all_pools: Sequence[Sequence[Candidate]]) -> PoolReport:
    # A problem that has no answer at all is a miss for every way of choosing, and not the scorer's failure.
    pools = [p for p in all_pools if any(c.scores for c in p) or not any(c.answer or c.correct for c in p)]
    if not pools:
        raise InputError("No candidate could be scored.")
    n = max(map(len, pools))
    likelihood = any(candidate.logprob is not None for pool in pools for candidate in pool)
    curve = {}
    for size in [*(2**power for power in range((n - 1).bit_length())), n]:
        rows = [_solved(pool, size, likelihood) for pool in pools]
        curve[size] = {way: fmean(row[way] for row in rows) for way in rows[0]}
    table = np.array([list(row.values()) for row in rows])
    return PoolReport(
        problems=len(pools),
        n=n,
        accuracy=curve[n],
        intervals=intervals(
            lambda drawn: dict(zip(rows[0], drawn @ table / len(pools), strict=True)), len(pools)
        ),
        curve=curve,
        unanswered=sum(candidate.answer is None for pool in all_pools for candidate in pool),
        unscored=sum(not candidate.scores for pool in all_pools for candidate in pool),
        skipped=len(all_pools) - len(pools),
    )


def spelled_alike(answers: Sequence[str | None], same: Callable[[str, str], bool]) -> list[str | None]:
    """Each answer in the spelling of the first that equals it. The reference has no say in this."""
    firsts: dict[str, str] = {}
    for answer in dict.fromkeys(filter(None, answers)):
        firsts[answer] = next(
            (other for other in dict.fromkeys(firsts.values()) if same(answer, other)), answer
        )
    return [firsts[answer] if answer else None for answer in answers]


def _solved(pool: Sequence[Candidate], size: int, likelihood: bool) -> dict[str, float]:
    """The chance that each way ends right, given `size` of the candidates."""
    subsets = _subsets(len(pool), min(size, len(pool)))
    right = np.array([candidate.correct for candidate in pool], dtype=float)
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
    return ways | {"oracle": float((subsets @ right > 0).mean())}


def _top(merits: np.ndarray, right: np.ndarray) -> float:
    """`merits` is [subsets, options], with minus infinity for one that is not there."""
    winners = (merits == merits.max(1, keepdims=True)) & (merits > -np.inf)
    return float((winners @ right / winners.sum(1).clip(min=1)).mean())


def _subsets(total: int, size: int) -> np.ndarray:
    if math.comb(total, size) <= SUBSETS:
        return np.array([[i in chosen for i in range(total)] for chosen in combinations(range(total), size)])
    rng = np.random.default_rng(derive_seed(0, total, size))
    return rng.permuted(np.tile(np.arange(total) < size, (SUBSETS, 1)), axis=1)
