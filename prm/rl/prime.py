"""From the log-probabilities of an implicit PRM that learns during RL to an advantage for each token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from statistics import fmean, pstdev

Rows = list[list[float]]

# Of the process rewards in `rloo`, beside the outcome.
PROCESS_WEIGHT = 0.5


@dataclass(frozen=True)
class Tokens:
    """One sample."""

    prm: Sequence[float]  # each token's log-probability under the PRM
    policy: Sequence[float]  # and under the policy, which is the PRM's reference
    credit: float  # 1 for a correct one

    def rewards(self, reference: bool) -> list[float]:
        return [own - reference * other for own, other in zip(self.prm, self.policy, strict=True)]


Groups = Sequence[Sequence[Tokens]]
# From a batch's groups to their advantages: [groups][samples][tokens].
TokenAdvantage = Callable[[Groups], list[Rows]]


def ranking_accuracy(groups: Groups, reference: bool) -> float | None:
    """How often the better of a group's two samples has the higher lowest reward. None if all are alike."""
    hits: list[float] = []
    for group in groups:
        rated = [(one.credit, min(one.rewards(reference))) for one in group]
        hits += [(a > b) + (a == b) / 2 for (high, a), (low, b) in product(rated, rated) if high > low]
    return fmean(hits) if hits else None


def blame(groups: Groups) -> list[Rows]:
    """A token gets 1 if it comes before any error, -1 if it is the first error, and 0 after that.

    In a wrong sample the PRM gives the chance of each. The reference counts if it helps to tell outcomes.
    """
    reference = (ranking_accuracy(groups, True) or 0) > (ranking_accuracy(groups, False) or 0)
    return [[_blamed(one.rewards(reference), one.credit) for one in group] for group in groups]


def _blamed(rewards: list[float], credit: float) -> list[float]:
    # The odds against each token, over a common factor that keeps them finite.
    lowest = min(0.0, *rewards)
    odds = [max(0.0, math.exp(lowest - reward) - math.exp(lowest)) + 1e-9 for reward in rewards]
    total = sum(odds)
    return [
        credit + (1 - credit) * (1 - (so_far + own) / total)
        for own, so_far in zip(odds, accumulate(odds), strict=True)
    ]


def rloo(groups: Groups) -> list[Rows]:
    """The paper's: log-ratios summed to the end, plus the outcome, each less the other samples' mean."""
    ratios = [[one.rewards(True) for one in group] for group in groups]
    largest = max(abs(value) for group in ratios for row in group for value in accumulate(reversed(row)))
    scale, found = PROCESS_WEIGHT / (largest + 1e-6), list[Rows]()
    for group, rows in zip(groups, ratios, strict=True):
        count, means, credits = len(group), sum(map(fmean, rows)), sum(one.credit for one in group)
        found.append([])
        for one, row in zip(group, rows, strict=True):
            to_go = list(accumulate(count * value - means for value in reversed(row)))[::-1]
            found[-1].append(
                [(scale * value + count * one.credit - credits) / (count - 1) for value in to_go]
            )
    every = [value for rows in found for row in rows for value in row]
    mean, spread = fmean(every), pstdev(every) + 1e-6
    return [[[(value - mean) / spread for value in row] for row in rows] for rows in found]
