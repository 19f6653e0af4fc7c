"""The labels that a PRM disputes."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from prm.records import Segment, Trace, is_step, json_line, with_columns
from prm.results import Result
from prm.text.messages import Note, Prompt, is_none


class Dispute(Result):
    """One label. Its line is also the form for a correction."""

    row: int  # of the data, from 1
    id: Annotated[int | str | None, Field(exclude_if=is_none)] = None
    candidate: Annotated[int | None, Field(exclude_if=is_none)] = None  # where a row holds several traces
    step: int  # from 0
    label: bool
    score: float
    doubt: float  # from 0.5 to 1
    copies: int = 1  # the traces with this label on this step, after the same text
    text: str
    critique: Note = None  # a critic's reasoning about the trace
    correction: bool | None = None  # the label that it should have
    corrected_by: str | None = None
    # Of a picked one, so that it can be judged without the data.
    prompt: Annotated[Prompt | None, Field(exclude_if=is_none)] = None
    steps: Annotated[list[Segment] | None, Field(exclude_if=is_none)] = None
    columns: dict[str, Any] = Field({}, exclude=True)  # the row's other ones

    def line(self) -> str:
        return json_line(with_columns(self.model_dump(mode="json"), self.columns, type(self).model_fields))


def step_keys(trace: Trace) -> list[bytes]:
    """For each step, a hash of all the text up to its end. Steps with the same key need the same label."""
    running, keys = hashlib.blake2b(json_line(trace.prompt).encode(), digest_size=12), []
    for segment in trace.segments:  # a message's entry leaves out its calls' arbitrary ids
        running.update(json_line(segment if isinstance(segment, str) else [segment.entry]).encode())
        keys += [running.digest()] * is_step(segment)
    return keys


def doubts(trace: Trace, scores: Sequence[float], threshold: float) -> Iterator[tuple[int, float]]:
    """Each step whose label is more likely wrong than right, and how likely."""
    sound = 1.0
    for step, (label, score) in enumerate(zip(trace.labels, scores, strict=True)):
        # The threshold moved to 0.5.
        right = score * (1 - threshold) / max(score * (1 - threshold) + (1 - score) * threshold, 1e-30)
        # After an error, a low score says nothing of the step itself.
        doubt = (1 - right) * sound if label else right
        verified = trace.rollouts and step == len(scores) - 1 and label == trace.correct
        if label is not None and doubt > 0.5 and not verified:
            yield step, doubt
        sound = min(sound, 2 * right)
