"""Traces in the form that TRL's PRM trainer takes."""

import logging
from collections.abc import Iterable, Iterator
from itertools import takewhile

from pydantic import BaseModel

from prm.records import Trace, prompt_text

log = logging.getLogger(__name__)


class TrlRow(BaseModel):
    prompt: str
    completions: list[str]
    labels: list[bool]


def as_trl(traces: Iterable[Trace]) -> Iterator[TrlRow]:
    """TRL needs a label on every step, so each trace ends before its first unlabelled one."""
    steps = emptied = 0
    for trace in traces:
        labels = [bool(label) for label in takewhile(lambda label: label is not None, trace.labels)]
        steps, emptied = steps + len(trace.labels) - len(labels), emptied + (not labels)
        if labels:
            yield TrlRow(
                prompt=prompt_text(trace.prompt), completions=trace.completions[: len(labels)], labels=labels
            )
    if steps:
        log.warning(
            "Cut %d steps at or after an unlabelled one, which left %d traces with none.", steps, emptied
        )
