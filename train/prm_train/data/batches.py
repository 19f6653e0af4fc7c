"""Which examples make an update, and how the ranks share it out."""

import math
import random
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice, pairwise

from prm_train.config import FitConfig
from prm_train.data.store import Index

GROUP_TRACES = 4


def batches(index: Index, config: FitConfig, seed: int) -> Iterator[list[int]]:
    """Every update of a run, as numbers of examples. It depends on neither the ranks nor their memory."""
    groups, rng = _groups(index, config), random.Random(seed)
    order = array("q", range(len(groups) // 3))

    def epochs() -> Iterator[list[int]]:
        for _ in count() if config.max_steps and not config.epochs else range(config.epochs or 1):
            rng.shuffle(order)
            yield from _epoch(index, (groups[3 * number : 3 * number + 3] for number in order), config)

    return islice(epochs(), config.max_steps)


def _groups(index: Index, config: FitConfig) -> "array[int]":
    """What is shuffled, as a problem, a start and a stop for each: all of a problem's traces, if they fit.

    Otherwise small parts of them, so that a problem with many traces does not have whole updates to itself.
    """
    groups = array("q")
    for problem in range(index.problems):
        _, lengths, counts = index.problem(problem)
        whole = _fits(sum(counts), sum(lengths), config)
        starts = [0] if whole else _counted(counts)[::GROUP_TRACES]
        for start, stop in pairwise([*starts, len(counts)]):
            groups.extend((problem, start, stop))
    return groups


def _epoch(index: Index, groups: Iterable[Sequence[int]], config: FitConfig) -> Iterator[list[int]]:
    """A group's traces stay together, to share their prefixes, unless they are more than a batch."""
    batch: list[int] = []
    traces = tokens = 0
    for problem, first, last in groups:
        numbers, lengths, counts = index.problem(problem, slice(first, last))
        starts = [0] if _fits(sum(counts), sum(lengths), config) else _counted(counts)
        for start, stop in pairwise([*starts, len(counts)]):
            more_traces, more_tokens = sum(counts[start:stop]), sum(lengths[start:stop])
            if batch and not _fits(traces + more_traces, tokens + more_tokens, config):
                yield batch
                batch, traces, tokens = [], 0, 0
            batch += numbers[start:stop]
            traces, tokens = traces + more_traces, tokens + more_tokens
    yield batch


def _counted(counts: list[bool]) -> list[int]:
    """Where the traces stand. Each is followed by the tricks that were made from it."""
    return [place for place, counted in enumerate(counts) if counted]


def _fits(traces: int, tokens: int, config: FitConfig) -> bool:
    return traces <= (config.most_traces or math.inf) and tokens <= (config.batch_tokens or math.inf)


def micro_batches(pack: Callable[[int], Iterable[list[int]]], budget: int, ranks: int) -> list[list[int]]:
    """Groups within `budget`, as few as fill whole rounds of the ranks, and as equal as can be.

    Ranks wait for each other after every group, so the largest of a round sets the pace.
    """
    groups = list(pack(budget))
    if ranks == 1:
        return groups
    slots = math.ceil(len(groups) / ranks) * ranks
    budgets = range(budget, 0, -max(1, budget // 1024))[::-1]
    tightest = bisect_left(budgets, True, key=lambda tokens: len(list(pack(tokens))) <= slots)
    return list(pack(budgets[tightest]))
