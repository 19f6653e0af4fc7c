"""Scoring several requests in one pass."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from prm.scorers.base import Encoded, StepScorer
from prm.scoring import Aggregate, Failed, Scored, Usage

# Only the scorer knows which tokens are new, so it is handed several batches' worth to merge and divide.
ADMITTED_BATCHES = 8

Outcomes = list[tuple[Scored | Failed, Usage]]


@dataclass(frozen=True)
class Work:
    """A request, or a part of one. It holds the scorer that encoded it, so a swap cannot change its model."""

    scorer: StepScorer
    entries: Sequence[Encoded | Failed]
    aggregate: Aggregate
    size: int  # tokens
    queued: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class BatchReport:
    """For the metrics."""

    traces: int
    tokens: int
    computed_tokens: int
    waits: list[float]  # seconds, of each piece of work


def as_work(
    scorer: StepScorer, entries: Iterable[Encoded | Failed], aggregate: Aggregate, budget: int
) -> Iterator[Work]:
    """In pieces that fit a batch. Those still queued are dropped if their client leaves."""
    piece, used = list[Encoded | Failed](), 0
    for entry in entries:
        tokens = 1 if isinstance(entry, Failed) else min(entry.tokens, budget)
        if used + tokens > budget:
            yield Work(scorer, piece, aggregate, used)
            piece, used = [], 0
        piece.append(entry)
        used += tokens
    if piece:
        yield Work(scorer, piece, aggregate, used)


def score_together(batch: Sequence[Work]) -> tuple[list[Outcomes | Exception], BatchReport]:
    """Work for one model and aggregate becomes one set of trees, and so shares its prefixes."""
    waits = [time.monotonic() - work.queued for work in batch]
    replies = _together(batch)
    # Such as too little memory: find whose fault it is.
    if len(batch) > 1 and isinstance(replies[0], Exception):
        replies = [_together([work])[0] for work in batch]
    scored = [reply for reply in replies if not isinstance(reply, Exception)]
    computed = sum(usage.computed_tokens for reply in scored for _, usage in reply)
    traces, tokens = sum(len(work.entries) for work in batch), sum(work.size for work in batch)
    return replies, BatchReport(traces, tokens, computed, waits)


def own_usage(work: Work, counted: set[int]) -> list[Usage]:
    """What each entry would cost if its request were the only one ever, so that none learns of another."""
    return [
        Usage() if isinstance(one, Failed) else Usage(tokens=one.tokens, computed_tokens=one.cost(counted))
        for one in work.entries
    ]


def _together(batch: Sequence[Work]) -> list[Outcomes | Exception]:
    outcomes = {}
    try:
        for key in dict.fromkeys((work.scorer, work.aggregate) for work in batch):
            entries = [
                entry for work in batch if (work.scorer, work.aggregate) == key for entry in work.entries
            ]
            outcomes[key] = iter(key[0].score_encoded(entries, key[1]))
    except Exception as error:
        return [RuntimeError(repr(error))] * len(batch)  # without the traceback, which holds the tensors
    return [[next(outcomes[work.scorer, work.aggregate]) for _ in work.entries] for work in batch]
