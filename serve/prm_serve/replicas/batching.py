"""Scoring several requests in one pass."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prm.scoring import Aggregate, Failed, Scored, Usage

if TYPE_CHECKING:
    from prm.scorers.local import Encoded, Scorer

# Only the scorer knows which tokens are new, so it is handed several batches' worth to merge and divide.
ADMITTED_BATCHES = 8

Outcomes = list[tuple[Scored | Failed, Usage]]


@dataclass(frozen=True)
class Work:
    """A request, or a part of one. It holds the scorer that encoded it, so a swap cannot change its model."""

    scorer: "Scorer"
    entries: "Sequence[Encoded | Failed]"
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


def as_work(scorer: "Scorer", entries: "Iterable[Encoded | Failed]", aggregate: Aggregate) -> Iterator[Work]:
    """In pieces that fit a batch. Those still queued are dropped if their client leaves."""
    budget, used = ADMITTED_BATCHES * scorer.config.micro_batch_tokens, 0
    piece: list[Encoded | Failed] = []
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


def own_usage(work: Work, counted: set[int]) -> Iterator[Usage]:
    """What each entry would cost if its request were the only one ever, so that none learns of another.

    `counted` holds the hashes of the request's prefixes so far.
    """
    for entry in work.entries:
        if isinstance(entry, Failed):
            yield Usage()
            continue
        cost, prefix, shares = 0, 0, work.scorer.model.backbone.takes_tree(entry.tokens)
        for segment in entry.segments:
            prefix = hash((prefix, *segment))
            cost += 0 if shares and prefix in counted else len(segment)
            counted.add(prefix)
        yield Usage(tokens=entry.tokens, computed_tokens=cost)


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
