"""The search methods. A new one is a generator here, and a line in `METHODS`.

A method works on one problem, and never sees its answer. It yields the forks that it wants grown, and is sent
their scored children. So many problems can share the batches of the policy and of the PRM.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from prm.scorers.ranking import count_votes
from prm.searching.branches import Branch, Fork
from prm.settings import derive_seed

Searching = Generator[list[Fork], list[Branch], None]
# What each finished branch votes for.
Ballots = Callable[[Sequence[Branch]], list[str | None]]


def sample(root: Branch, n: int, seed: int, width: int) -> Searching:
    yield [Fork(root, n, seed)]


def beam(root: Branch, n: int, seed: int, width: int) -> Searching:
    """Each round keeps the best distinct traces. Finished ones keep their places, and so end it."""
    places, forks, finished = max(1, n // width), [Fork(root, n, seed)], list[Branch]()
    for depth in count(1):
        grown = [branch for branch in (yield forks) if branch.score]
        finished += [branch for branch in grown if branch.state == "stop"]
        rivals = finished + [branch for branch in grown if branch.state == "pause"]
        distinct = {(branch.state, branch.steps): branch for branch in rivals}
        forks = [
            Fork(branch, len(range(place, n, places)), derive_seed(seed, depth, place))
            for place, branch in enumerate(best_first(distinct.values())[:places])
            if branch.state == "pause"
        ]
        if not forks:
            return


def best(ranked: Sequence[Branch], ballots: Ballots) -> Branch:
    return ranked[0]


def vote(ranked: Sequence[Branch], ballots: Ballots) -> Branch:
    """The best trace of the answer whose traces have the highest sum of rewards."""
    votes = count_votes(ballots(ranked), [branch.merit[0] for branch in ranked])
    return ranked[votes[0][1][0] if votes else 0]


def best_first(branches: Iterable[Branch]) -> list[Branch]:
    return sorted(branches, key=lambda branch: branch.merit, reverse=True)


@dataclass(frozen=True)
class Method:
    search: Callable[[Branch, int, int, int], Searching]
    choose: Callable[[Sequence[Branch], Ballots], Branch] = best  # among the finished, with the best first
    # Its forks grow by one step. Otherwise they grow to the end, and the first samples serve for a smaller N.
    stepwise: bool = False


METHODS = {"best_of_n": Method(sample), "vote": Method(sample, vote), "beam": Method(beam, stepwise=True)}
