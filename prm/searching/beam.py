"""Beam search: each round keeps the best distinct traces."""

from itertools import count

from prm.searching.branches import Branch, Budget, Fork, Searching, best_first, distinct
from prm.settings import derive_seed


def beam(root: Branch, budget: Budget, seed: int) -> Searching:
    """Finished traces keep their places, and so end it."""
    n, places = budget.n, max(1, budget.n // budget.width)
    forks, finished = [Fork(root, n, seed)], list[Branch]()
    for depth in count(1):
        grown = yield forks
        finished += [branch for branch in grown if branch.state == "stop"]
        rivals = distinct(finished + [branch for branch in grown if branch.state == "pause"])
        forks = [
            Fork(branch, len(range(place, n, places)), derive_seed(seed, depth, place))
            for place, branch in enumerate(best_first(rivals)[:places])
            if branch.state == "pause"
        ]
        if not forks:
            return
