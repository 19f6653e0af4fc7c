"""Which examples make an update, and how the ranks share it out."""

import math
import random
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice

from prm_train.config import FitConfig
from prm_train.store import Index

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
        lengths = index.problem(problem)[1]
        size = len(lengths) if _fits(len(lengths), sum(lengths), config) else GROUP_TRACES
        for start in range(0, len(lengths), size):
            groups.extend((problem, start, start + size))
    return groups


def _epoch(index: Index, groups: Iterable[Sequence[int]], config: FitConfig) -> Iterator[list[int]]:
    """A group's traces stay together, to share their prefixes, unless they are more than a batch."""
    batch: list[int] = []
    used = 0
    for problem, start, stop in groups:
        numbers, lengths = index.problem(problem, slice(start, stop))
        whole = _fits(len(numbers), sum(lengths), config)
        for part, tokens in (
            [(numbers, sum(lengths))] if whole else zip(([n] for n in numbers), lengths, strict=True)
        ):
            if batch and not _fits(len(batch) + len(part), used + tokens, config):
                yield batch
                batch, used = [], 0
            batch += part
            used += tokens
    yield batch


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
