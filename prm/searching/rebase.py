"""Reward-balanced search (REBASE): the better a trace's reward, the more next steps it gets."""

import math
from itertools import count

from prm.searching.branches import Branch, Budget, Fork, Searching, best_first
from prm.settings import derive_seed

TEMPERATURE = 0.2  # of the softmax over rewards, as in its authors' shipped settings


def rebase(root: Branch, budget: Budget, seed: int) -> Searching:
    """Each round shares out `n` next steps, less one for each trace that has ended."""
    forks, left = [Fork(root, budget.n, seed)], budget.n
    for depth in count(1):
        grown = yield forks
        left -= sum(branch.state != "pause" for branch in grown)
        ranked = best_first(branch for branch in grown if branch.state == "pause")
        counts = _shares(left, [math.exp(branch.reward / TEMPERATURE) for branch in ranked])
        forks = [
            Fork(branch, n, derive_seed(seed, depth, place))
            for place, (branch, n) in enumerate(zip(ranked, counts, strict=True))
            if n
        ]
        if not forks:
            return


def _shares(total: int, weights: list[float]) -> list[int]:
    """In proportion, and rounded up from the heaviest on, so the lightest may get none."""
    counts = list[int]()
    for place, weight in enumerate(weights):
        counts.append(math.ceil(round((total - sum(counts)) * weight / sum(weights[place:]), 9)))
    return counts
