"""Scores and verdicts for any number of traces, by problem. The work goes on after a stop."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, compress, groupby
from typing import NamedTuple

from pydantic import TypeAdapter

from prm.answers.equivalence import spelled_alike
from prm.io.spool import Spool
from prm.job import JobSettings
from prm.records import Trace, json_line
from prm.runtime.journal import kept_lines
from prm.runtime.progress import progress
from prm.scorers.base import StepScorer, Unread, score_with
from prm.scorers.named import Model, stays_same
from prm.scoring import Aggregate, Failed, Item, Scored, chunked
from prm.tasks import ends_right
from prm.tasks.base import VERDICTS, Verdict
from prm.tasks.verifier import Verifier
from prm.text.messages import prompt_text


class Reading(NamedTuple):
    trace: Trace
    result: Scored | Failed
    verdict: Verdict | None  # by the file, or else by the verifier; None if neither can tell


@contextmanager
def read_all(
    traces: Spool[Trace], model: Model, scorer: StepScorer, verifier: Verifier, aggregate: Aggregate | None
) -> Iterator[Iterator[list[Reading]]]:
    """The readings of one problem after another's. With an `aggregate`, traces count as finished.

    `scorer` is the opened `model`. Work is kept for a rerun only if that cannot change unseen.
    """
    finished, aggregate = aggregate is not None, aggregate or "min"
    info, so_far = scorer.info(), Unread()
    _warn.cache_clear()

    def read(chunk: Sequence[Trace]) -> Iterator[str]:
        results = score_with(scorer, [Item.of(one, finished) for one in chunk], info.model_version, aggregate)
        so_far.add(results)
        asked = [finished and _told(one) is None and one.problem.verifiable for one in chunk]
        if finished and verifier.own and any(_told(one) is not None for one in chunk):
            _warn("Rows that have `correct` or labels keep that verdict, and your verifier is not asked.")
        verdicts = iter(verifier.grade_traces(list(compress(chunk, asked))))
        for one, result, ask in zip(chunk, results, asked, strict=True):
            yield json_line([result, next(verdicts) if ask else _told(one)])

    key = {
        "data": traces.digest,
        "model": [info.model_version, info.precision, info.split, aggregate, finished],
    }
    kept = (
        key | {"verifier": verifier.config.fingerprint()}
        if stays_same(model, info) and verifier.config.is_known
        else None
    )
    with (
        progress("Score", traces.count) as bar,
        kept_lines(kept, chunked(traces), read, lambda chunk: bar.advance(len(chunk))) as lines,
    ):
        readings = _readings(traces, lines)
        groups = (list(group) for _, group in groupby(readings, lambda one: prompt_text(one.trace.posed)))
        yield chain.from_iterable(map(_by_reference, groups))


def _readings(traces: Iterable[Trace], lines: Iterable[str]) -> Iterator[Reading]:
    unread = Unread()  # anew, since an earlier call may have written some lines
    for trace, line in zip(traces, lines, strict=True):
        reading = Reading(trace, *_LINE.validate_json(line))
        unread.add([reading.result])
        yield reading
    unread.finish()


def _by_reference(group: list[Reading]) -> list[list[Reading]]:
    """One prompt with two different answers is two problems."""
    if not all(one.trace.answer for one in group):
        return [group]
    pools: dict[str | None, list[Reading]] = {}
    for one, answer in zip(group, spelled_alike([str(one.trace.answer) for one in group]), strict=True):
        pools.setdefault(answer, []).append(one)
    if len(pools) > 1:
        _warn(
            "Some rows have the same prompt but different answers, so they count as different problems. If "
            "those are the model's own answers, name the column of reference answers with "
            "`columns={'answer': NAME}`."
        )
    return list(pools.values())


_warn = cache(logging.getLogger(__name__).warning)  # once in each call
_LINE = TypeAdapter(tuple[Scored | Failed, Verdict | None])


def _told(trace: Trace) -> Verdict | None:
    right = ends_right(trace)
    return None if right is None else trace.credit if trace.credit and not right else VERDICTS[right]


def cut_by_user(traces: Iterable[Trace], config: JobSettings) -> Iterator[Trace]:
    """Free text is cut here only by the user's own rule. Otherwise the PRM cuts it by its own."""
    split = config.own_split
    return (trace.cut(split) if split else trace for trace in traces)
