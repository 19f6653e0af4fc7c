"""Traces in the form that TRL's PRM trainer takes."""

import logging
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from prm.errors import InputError
from prm.records import Trace
from prm.text.messages import prompt_text

log = logging.getLogger(__name__)


def as_trl(traces: Iterable[Trace]) -> Iterator[dict[str, Any]]:
    """TRL needs a label on every step, so each trace ends before its first unlabelled one."""
    steps = emptied = 0
    for trace in traces:
        if trace.steps != trace.segments:
            raise InputError(
                "TRL's format has no place for the context between a trace's steps, such as a tool's "
                "output. Remove such traces."
            )
        labels = [bool(label) for label in takewhile(lambda label: label is not None, trace.labels)]
        steps, emptied = steps + len(trace.labels) - len(labels), emptied + (not labels)
        if labels:
            yield {
                "prompt": prompt_text(trace.prompt),
                "completions": trace.steps[: len(labels)],
                "labels": labels,
            }
    if steps:
        log.warning(
            "TRL needs a label on every step, so each trace ends before its first unlabelled step. That "
            "cut %d steps, and left %d traces with none.",
            steps,
            emptied,
        )
