"""An adaptive budget: one trace at a time while the PRM is sure, and more tries where it has doubts."""

import math
from collections import Counter
from itertools import count

from prm.searching.branches import Branch, Budget, Fork, Searching, best_first, distinct
from prm.settings import derive_seed

# A step with this score, after only such steps, is never tried again. So a stream can send it.
SETTLED = 0.9


def adaptive(root: Branch, budget: Budget, seed: int) -> Searching:
    """Samples a next step for the prefixes that promise most, until a trace ends that the PRM is sure of.

    It gives up once it has sampled as many steps as `n` whole traces would have.
    """
    base, prefixes, forks = root, [root], [Fork(root, 1, seed)]
    tries, depths, seen = Counter[int](), {root.number: 0}, set[object]()
    to_beat = -1.0  # the best reward of a finished trace
    doubtful = failures = 0  # samples since a step was settled; those of them cut off or not scored
    for number in count(1):
        grown = yield [Fork(base, 0), *forks]
        tries.update(one.parent for one in grown)
        failures += sum(not one.score for one in grown)
        depths |= {one.number: depths[one.parent] + 1 for one in grown}
        new = [one for one in best_first(distinct(grown)) if (one.state, one.steps) not in seen]
        seen |= {(one.state, one.steps) for one in new}
        finished = [one for one in new if one.state == "stop"]
        if any(_certainty(one) >= budget.sure for one in finished):
            return
        to_beat = max([to_beat, *(one.reward for one in finished)])
        # Further steps only lower a reward, so a prefix that is already behind a finished trace is hopeless.
        hopeful = [one for one in new if one.state == "pause" and one.reward > to_beat]
        if settled := [one for one in hopeful if one.parent == base.number and _settles(one, budget)]:
            base, prefixes, doubtful, failures = settled[0], settled[:1], 0, 0
        else:
            prefixes = [one for one in prefixes if _reward(one) > to_beat] + hopeful
            doubtful += len(grown)
        if (left := budget.n * max(depths.values()) - tries.total()) > 0:
            picks = _share(prefixes, tries, max(1, min(left, budget.n, doubtful // 2)))
        elif to_beat <= 0 and failures < budget.n:  # nothing has finished, so follow one trace to its end
            untried = best_first(one for one in prefixes if not tries[one.number])
            picks = [(one, 1) for one in [one for one in untried if one in hopeful] or untried][:1]
        else:
            return
        if not (forks := [Fork(one, n, derive_seed(seed, number, one.number)) for one, n in picks]):
            return


def _share(prefixes: list[Branch], tries: Counter[int], samples: int) -> list[tuple[Branch, int]]:
    """Each sample goes to the prefix with the highest reward, which counts for less with every try."""
    counts = Counter[int]()

    def promise(place: int) -> float:
        return _reward(prefixes[place]) / math.sqrt(1 + tries[prefixes[place].number] + counts[place])

    for _ in range(samples if prefixes else 0):
        counts[max(range(len(prefixes)), key=promise)] += 1
    return [(prefixes[place], n) for place, n in counts.items()]


def _reward(prefix: Branch) -> float:
    return prefix.reward if prefix.score else 1.0


def _certainty(finished: Branch) -> float:
    """The chance that it is right. A bold first step lowers a reward, however well the trace ends."""
    assert finished.score
    return finished.reward if finished.score.end is None else finished.score.end


def _settles(step: Branch, budget: Budget) -> bool:
    assert step.score
    return step.score.scores[-1] >= max(SETTLED, budget.sure)
