"""The table of search methods. A new one is a generator in a file of its own, and a line in `METHODS`.

A method works on one problem, and never sees its answer. It yields the forks that it wants grown, and is sent
their scored children. So the same method serves a file of problems and a request to the service.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prm.scorers.ranking import count_votes
from prm.searching.adaptive import adaptive
from prm.searching.beam import beam
from prm.searching.branches import Branch, Budget, Fork, Searching
from prm.searching.dvts import dvts
from prm.searching.rebase import rebase

# What each finished branch votes for.
Ballots = Callable[[Sequence[Branch]], list[str | None]]


def sample(root: Branch, budget: Budget, seed: int) -> Searching:
    yield [Fork(root, budget.n, seed)]


def best(ranked: Sequence[Branch], ballots: Ballots) -> Branch:
    return ranked[0]


def vote(ranked: Sequence[Branch], ballots: Ballots) -> Branch:
    """The best trace of the answer whose traces have the highest sum of rewards."""
    votes = count_votes(ballots(ranked), [branch.reward for branch in ranked])
    return ranked[votes[0][1][0] if votes else 0]


def majority(ranked: Sequence[Branch], ballots: Ballots) -> Branch:
    """The baseline: the first trace of the commonest answer. No score has a say, even in a tie."""
    sampled = sorted(ranked, key=lambda branch: branch.number)
    votes = count_votes(ballots(sampled), [1] * len(sampled))
    return sampled[votes[0][1][0] if votes else 0]


@dataclass(frozen=True)
class Method:
    search: Callable[[Branch, Budget, int], Searching]
    choose: Callable[[Sequence[Branch], Ballots], Branch] = best  # among the finished, with the best first
    stepwise: bool = False  # its forks grow by one step, and otherwise to the end
    needs_steps: bool = False  # it makes no sense with a policy that only writes whole replies
    settings: tuple[str, ...] = ()  # that it reads, beside `n`


METHODS = {
    "adaptive": Method(adaptive, stepwise=True, settings=("sure",)),
    "best_of_n": Method(sample),
    "vote": Method(sample, vote),
    "majority": Method(sample, majority),
    "beam": Method(beam, stepwise=True, needs_steps=True, settings=("width",)),
    "dvts": Method(dvts, stepwise=True, needs_steps=True, settings=("width",)),
    "rebase": Method(rebase, stepwise=True, needs_steps=True),
}
