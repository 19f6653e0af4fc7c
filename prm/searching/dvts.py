"""Diverse verifier tree search: several greedy searches that never compete, and so stay different."""

from itertools import count, islice

from prm.searching.branches import Branch, Budget, Fork, Searching, best_first
from prm.settings import derive_seed


def dvts(root: Branch, budget: Budget, seed: int) -> Searching:
    """Each subtree samples `width` next steps and keeps its own best. It ends when that one is finished."""
    trees = max(1, budget.n // budget.width)
    forks = [Fork(root, len(range(tree, budget.n, trees)), derive_seed(seed, tree)) for tree in range(trees)]
    for depth in count(1):
        grown = iter((yield forks))
        leaders = [(fork, best_first(islice(grown, fork.n))) for fork in forks]
        forks = [
            Fork(ranked[0], fork.n, derive_seed(fork.seed, depth))
            for fork, ranked in leaders
            if ranked and ranked[0].state == "pause"
        ]
        if not forks:
            return
