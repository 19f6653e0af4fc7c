"""Merging corrections into a copy of the labels."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from prm.auditing.disputes import step_keys
from prm.errors import InputError, describe
from prm.io.files import write_records
from prm.io.readers import Reader, data_name
from prm.io.rows import Data, read_rows
from prm.io.spool import spooled
from prm.io.text_rows import column_name
from prm.job import JobSettings
from prm.records import Trace
from prm.results import Output, Result
from prm.runtime.resuming import new_outputs, scratch

_BY_A_MODEL = "model-labelled: "


class Correction(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    """The columns of an audit's line that a merge reads. With `text`, it checks that the step is the same."""

    row: int | None = None
    id: str | None = None
    candidate: int = 0
    step: int = Field(ge=0)
    text: str | None = None
    correction: bool
    corrected_by: str = "an audit"

    @field_validator("correction", mode="before")
    @classmethod
    def _from_words(cls, value: Any) -> Any:
        return (
            {"right": True, "wrong": False}.get(value.strip().lower(), value.strip())
            if isinstance(value, str)
            else value
        )


class MergeSummary(Result):
    traces: int
    corrections: int  # lines that give one
    changed_labels: int
    changed_traces: int
    skipped_rows: int


def merge_corrections(
    data: Data,
    corrections: Data,
    *,
    out: str | Path | None = None,
    config: JobSettings | None = None,
    **settings: Any,
) -> Output[Trace, MergeSummary]:
    """The traces, with each `correction` on its step, and on every copy of that step after the same text."""
    reader = JobSettings.of(config, settings).reader(data)
    waiting, wanted, counts = _read(corrections), dict[bytes, tuple[str, Correction]](), Counter[str]()
    given = sum(map(len, waiting.values()))
    with (
        new_outputs(Path(out) if out else None),
        scratch(None) as folder,
        spooled(_matching(reader, waiting, wanted), lambda _: "") as traces,
    ):
        path = Path(out or folder / "corrected.jsonl")
        write_records(path, (_corrected(trace, wanted, counts) for trace in traces))
        summary = MergeSummary(
            traces=traces.count,
            corrections=given,
            changed_labels=counts["labels"],
            changed_traces=counts["traces"],
            skipped_rows=reader.skipped,
        )
        return Output(Trace, summary, path, temporary=not out)


# By a row's number or id, and the candidate; each with its own place, for errors.
_Waiting = dict[tuple[int | str, int], list[tuple[str, Correction]]]


def _read(source: Data) -> _Waiting:
    waiting: _Waiting = defaultdict(list)
    for place, row in read_rows(source, Correction.model_fields):
        place = f"{data_name(source)}, {place}"
        if not isinstance(row, dict):
            raise InputError(f"{place}: {row if isinstance(row, Exception) else 'it is not a JSON object'}")
        filled = {column_name(str(name)): value for name, value in row.items() if value not in (None, "")}
        if "correction" in filled:
            try:
                one = Correction.model_validate(filled)
            except ValidationError as error:
                raise InputError(f"{place}: {describe(error)}") from None
            if (name := one.id if one.row is None else one.row) is None:
                raise InputError(f"{place}: a correction needs the trace's `row` or `id`.")
            waiting[name, one.candidate].append((place, one))
    if not waiting:
        raise InputError(
            f"No line of {data_name(source)} has a `correction`. On each line that you checked, set it to "
            "true if the step is right, or false if it is wrong."
        )
    return waiting


def _matching(
    reader: Reader, waiting: _Waiting, wanted: dict[bytes, tuple[str, Correction]]
) -> Iterator[Trace]:
    """Every trace. As they pass, `wanted` gets each correction under its step's key."""
    met = set[tuple[int | str, int]]()
    for origin, trace in reader.located(reader.traces()):
        names = [origin["row"], *([str(origin["id"])] if "id" in origin else [])]
        for name in ((name, origin.get("candidate", 0)) for name in names):
            for place, one in waiting.get(name, ()):
                if name in met:
                    raise InputError(f"{place}: several rows have the id {one.id!r}. Give its `row`.")
                if one.id and "id" in origin and one.id != str(origin["id"]):
                    raise InputError(
                        f"{place}: the `id` is {one.id!r}, but row {one.row} of {reader.source} has the id "
                        f"{origin['id']!r}. Give the file that was audited."
                    )
                if one.step >= len(trace.steps):
                    raise InputError(f"{place}: that trace has no step {one.step}. Steps count from 0.")
                if one.text is not None and one.text.split() != trace.steps[one.step].split():
                    raise InputError(
                        f"{place}: its `text` differs from that step's text in {reader.source}. Give the "
                        "file that was audited."
                    )
                other, first = wanted.setdefault(step_keys(trace)[one.step], (place, one))
                if first.correction != one.correction:
                    raise InputError(
                        f"{place} and {other} correct the same step in opposite ways. Remove one of them."
                    )
            met.update({name} & waiting.keys())
        yield trace
    for name in (name for name in waiting if name not in met):
        raise InputError(
            f"{waiting[name][0][0]}: {reader.source} has no such trace. Give the file that was audited."
        )


def _corrected(trace: Trace, wanted: dict[bytes, tuple[str, Correction]], counts: Counter[str]) -> Trace:
    changes = {
        step: wanted[key][1]
        for step, key in enumerate(step_keys(trace))
        if key in wanted and wanted[key][1].correction != trace.labels[step]
    }
    if not changes:
        return trace
    counts.update(labels=len(changes), traces=1)
    sources = [
        str(trace.get("labelled_by") or "the data"),
        *dict.fromkeys(one.corrected_by for one in changes.values()),
    ]
    by = "; corrected by ".join(source.removeprefix(_BY_A_MODEL) for source in sources)
    return trace.model_copy(
        update={
            "labels": [changes[n].correction if n in changes else old for n, old in enumerate(trace.labels)],
            # The old value would contradict the new label.
            "values": trace.values and [None if n in changes else old for n, old in enumerate(trace.values)],
            "labelled_by": _BY_A_MODEL * any(source.startswith(_BY_A_MODEL) for source in sources) + by,
        }
    )
