"""What a file's labels look like as a whole: their spread, duplicates and conflicts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from prm.records import Trace
from prm.results import Result
from prm.text.messages import prompt_text

BANDS = 10
# Of each kind, for the report.
SHOWN = 20


class Band(BaseModel):
    """The steps with a value from `low` up to the next band's, and the labelled ones with such a score."""

    low: float
    values: int = 0
    scores_of_right: int = 0
    scores_of_wrong: int = 0


class Conflict(BaseModel):
    """One step, after the same text, that is labelled both ways."""

    row_labelled_right: int
    row_labelled_wrong: int
    step: int
    prompt: str
    text: str


class AuditSummary(Result):
    traces: int = 0
    unscored: int = 0  # traces
    labels: dict[str, int] = {"right": 0, "wrong": 0, "unlabelled": 0}
    spread: list[Band] = [Band(low=band / BANDS) for band in range(BANDS)]
    duplicates: int = 0  # traces whose text an earlier one has too
    conflicts: int = 0
    first_conflicts: list[Conflict] = []
    disputed: int = 0  # labels
    written: int = 0  # lines
    opinions: dict[str, int] | None = None  # of rollouts or a reviewer: changed, confirmed and undecided
    model_version: str
    skipped_rows: int = 0


class Census:
    """Counts traces into a summary. It keeps a hash of each labelled step, and no text."""

    def __init__(self, summary: AuditSummary) -> None:
        self.summary = summary
        self.copies = Counter[tuple[bytes, bool]]()
        self._rows: dict[tuple[bytes, bool], int] = {}
        self._traces: set[bytes] = set()

    def add(self, origin: dict[str, Any], trace: Trace, keys: list[bytes], scores: Sequence[float]) -> None:
        """A trace that could not be scored has no `scores`."""
        summary = self.summary
        summary.traces += 1
        summary.unscored += not scores
        summary.duplicates += keys[-1] in self._traces
        self._traces.add(keys[-1])
        for value in trace.values or ():
            if value is not None:
                self._band(value).values += 1
        for step, (key, label) in enumerate(zip(keys, trace.labels, strict=True)):
            summary.labels["unlabelled" if label is None else "right" if label else "wrong"] += 1
            if label is None:
                continue
            if scores:
                self._band(scores[step]).scores_of_right += label
                self._band(scores[step]).scores_of_wrong += not label
            self.copies[key, label] += 1
            self._rows.setdefault((key, label), origin["row"])
            if self.copies[key, label] == 1 and (key, not label) in self._rows:
                self._conflict(trace, step, self._rows[key, True], self._rows[key, False])

    def _conflict(self, trace: Trace, step: int, right: int, wrong: int) -> None:
        self.summary.conflicts += 1
        if self.summary.conflicts <= SHOWN:
            self.summary.first_conflicts.append(
                Conflict(
                    row_labelled_right=right,
                    row_labelled_wrong=wrong,
                    step=step,
                    prompt=prompt_text(trace.prompt),
                    text=trace.steps[step],
                )
            )

    def _band(self, value: float) -> Band:
        return self.summary.spread[min(int(value * BANDS), BANDS - 1)]
