"""Which examples make an update, and how the ranks share it out."""

import math
import random
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice

from prm_train.config import FitConfig
from prm_train.store import Index


def batches(index: Index, config: FitConfig, seed: int) -> Iterator[list[int]]:
    """Every update of a run, as numbers of examples. It depends on neither the ranks nor their memory."""
    problems, rng = array("q", range(index.problems)), random.Random(seed)

    def epochs() -> Iterator[list[int]]:
        for _ in count() if config.max_steps and not config.epochs else range(config.epochs or 1):
            rng.shuffle(problems)
            yield from _epoch(index, problems, config)

    return islice(epochs(), config.max_steps)


def _epoch(index: Index, problems: Iterable[int], config: FitConfig) -> Iterator[list[int]]:
    """A problem's traces stay together, to share their prefixes, unless they are more than a batch."""
    most, most_tokens = config.most_traces or math.inf, config.batch_tokens or math.inf
    batch: list[int] = []
    used = 0
    for problem in problems:
        numbers, lengths = index.problem(problem)
        whole = len(numbers) <= most and sum(lengths) <= most_tokens
        for part, tokens in (
            [(numbers, sum(lengths))] if whole else zip(([n] for n in numbers), lengths, strict=True)
        ):
            if batch and (len(batch) + len(part) > most or used + tokens > most_tokens):
                yield batch
                batch, used = [], 0
            batch += part
            used += tokens
    yield batch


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
