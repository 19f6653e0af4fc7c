"""Records out of a source, whatever its format. Every reader streams, and none drops a row unreported."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, ValidationError

from prm.data import fields, labelled, safety_rows, unlabelled
from prm.data.fields import Row
from prm.data.records import Exchange, Preference, Problem, Solution, Trace
from prm.data.rows import read_rows
from prm.data.text_rows import Rows, column_name
from prm.errors import InputError, describe
from prm.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

Column = Literal[
    "prompt", "answer", "solution", "response", "responses", "steps", "labels", "label", "correct",
    "harmful", "category", "human_refused", "human_unsafe", "chosen", "rejected",
]  # fmt: skip
SHOWN_BAD_ROWS = 10
# So many rows tell what a file holds, since the first may be a bad one.
TELLING_ROWS = 16
_BAD_ROW = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_HEADERS = {*fields.PROMPT, *fields.ANSWER, *safety_rows.HEADERS}
_HEADERS |= {"input", "response", "conversations", "messages", "chosen"}
_ALIASES = {"steps": fields.STEPS, "label": fields.LABELS, "response": ("responses", *fields.STEPS)}


class DataConfig(Settings):
    columns: dict[Column, str] = Field({}, description="our name for a column, and yours; dots go inside")
    skip_bad_rows: bool = False
    neutral: Literal["right", "wrong", "unlabelled"] = Field("right", description="PRM800K's rating 0")


class Reader:
    """A file or a Hub data set. After a pass, `skipped` is the number of bad rows left out."""

    def __init__(self, source: str | Path, config: DataConfig | None = None) -> None:
        self.source, self.config = source, config or DataConfig()
        self.skipped = 0
        self.origin: dict[str, Any] = {}  # of the latest record: its `row`, from 1, and that row's own `id`

    def problems(self) -> Iterator[Problem]:
        return self._read(_problems)

    def questions(self) -> Iterator[Problem]:
        """Problems, with or without answers."""
        return self._read(lambda row: [unlabelled.problem(row, answered=False)], blank_answers=True)

    def traces(self) -> Iterator[Trace]:
        return self._read(self._traces)

    def preferences(self) -> Iterator[Preference]:
        return self._read(lambda row: [safety_rows.preference(row)])

    def exchanges(self, *, labelled: bool = False, answered: bool = False) -> Iterator[Exchange]:
        """Requests. `labelled` ones must say `harmful`, and `answered` ones hold a response."""
        return self._read(lambda row: [safety_rows.exchange(row, labelled, answered)])

    def solutions(self) -> Iterator[Solution]:
        """Any trace or candidate, without its step labels."""
        return self._read(self._solutions)

    def answered(self, *, prompts: bool = True) -> Iterator[Solution]:
        """Solutions that have a reference answer, or say `harmful`. Grading needs no `prompts`."""
        first, rows = self._look_ahead()
        # Beside responses, `solution` is the reference, and must not be graded in a missing one's place.
        responses = any("response" in row or unlabelled.has_solutions(row) for row in first)

        def convert(row: Row) -> list[Solution]:
            if "response" in row and not unlabelled.has_solutions(row):
                row = row | {"response": ""}
            elif not (responses or unlabelled.has_solutions(row)):
                worked = row.get("solution") if row.get("harmful") is None else safety_rows.demonstration(row)
                row = row | ({"response": worked, "solution": None} if isinstance(worked, str) else {})
            if not prompts and fields.optional(row, *fields.PROMPT) is None:
                row = row | {"prompt": ""}
            if row.get("harmful") is None and not fields.answer(row)[0]:
                fields.required(row, "answer")
                raise ValueError("`answer` is blank")
            if prompts:
                unlabelled.problem(row)
            return self._solutions(row)

        yield from self._read(convert, rows)

    def records(self) -> Iterator[Trace | Solution | Problem]:
        """The richest kind that the first rows hold; every row must hold it."""
        yield from self._records(*self._look_ahead())

    def converted(self) -> Iterator[Trace | Solution | Problem | Preference | Exchange]:
        """`records`, or else the preferences or the responses to safety requests that the rows are."""
        first, rows = self._look_ahead()
        if any(_kind(row) == 2 and {"chosen", "rejected"} <= row.keys() for row in first):
            yield from self._read(lambda row: [safety_rows.preference(row)], rows)
        elif any(map(safety_rows.is_exchange, first)) and not any(map(unlabelled.is_candidate, first)):
            yield from self._read(lambda row: [safety_rows.exchange(row, False, True)], rows)
        else:
            yield from self._records(first, rows)

    def located(self, records: Iterable[T]) -> Iterator[tuple[dict[str, Any], T]]:
        """Each of this reader's records with its `origin`, for output that must be matched to the file."""
        return ((self.origin, record) for record in records)

    def _records(self, first: list[Row], rows: Rows) -> Iterator[Trace | Solution | Problem]:
        kind = min(map(_kind, first), default=None)

        def convert(row: Row) -> Iterable[Trace | Solution | Problem]:
            nonlocal kind
            kind = _kind(row) if kind is None else kind
            if _kind(row) < kind:
                raise ValueError("the row has labels or solutions, but the first rows had none")
            return (
                self._traces(row) if kind == 0 else unlabelled.solutions(row) if kind == 1 else _problems(row)
            )

        yield from self._read(convert, rows)

    def _traces(self, row: Row) -> list[Trace]:
        return labelled.traces(row, {"right": 1.0, "wrong": 0.0}.get(self.config.neutral))

    def _solutions(self, row: Row) -> list[Solution]:
        if unlabelled.has_solutions(row) or not labelled.trace_format(row):
            return unlabelled.solutions(row)
        return [
            Solution(prompt=t.prompt, steps=t.completions, answer=t.answer, harmful=t.harmful)
            for t in self._traces(row)
        ]

    def _rows(self) -> Rows:
        headers = _HEADERS | {column_name(name) for name in self.config.columns.values()}
        return _unwrapped(read_rows(self.source, headers))

    def _look_ahead(self) -> tuple[list[Row], Rows]:
        """The first readable rows, and every row."""
        rows, first = self._rows(), []
        head = list(islice(rows, TELLING_ROWS))
        for _, row in head:
            with suppress(*_BAD_ROW):
                unlabelled.has_solutions(clean := self._clean(row))  # raises on a bad pool
                first.append(clean)
        return first, chain(head, rows)

    def _read(
        self, convert: Callable[[Row], Iterable[T]], rows: Rows | None = None, blank_answers: bool = False
    ) -> Iterator[T]:
        self.skipped = good = empty = 0
        for number, (place, row) in enumerate(rows or self._rows(), 1):
            try:
                records = list(convert(clean := self._clean(row, blank_answers)))
            except _BAD_ROW as error:
                self._refuse(f"{self.source}, {place}: {_cause(error)}")
                continue
            good, empty = good + bool(records), empty + (not records)
            name = fields.optional(clean, *fields.ID)
            origin = {"row": number} | (
                {} if name is None else {"id": name if type(name) is int else str(name)}
            )
            for part, record in enumerate(records):
                self.origin = origin | ({"candidate": part} if len(records) > 1 else {})
                yield record
        if self.skipped:
            log.warning("Skipped %d bad rows of %s.", self.skipped, self.source)
        if empty:
            log.warning("%d rows of %s hold no rated step.", empty, self.source)
        if not good:
            raise InputError(f"{self.source} holds no {'usable ' if self.skipped + empty else ''}rows.")

    def _refuse(self, message: str) -> None:
        if not self.config.skip_bad_rows:
            raise InputError(message) from None
        self.skipped += 1
        if self.skipped <= SHOWN_BAD_ROWS:
            log.warning("Skipping %s", message)

    def _clean(self, row: Any, blank_answers: bool = False) -> Row:
        if isinstance(row, ValueError):
            raise row
        if not isinstance(row, dict):
            raise ValueError(f"expected a JSON object, found {type(row).__name__}")
        json.dumps(row, ensure_ascii=False, default=str).encode()
        row = {column_name(key): value for key, value in row.items()}
        named: Row = {ours: _at(row, theirs) for ours, theirs in self.config.columns.items()}
        if named.get("answer", "") is None:  # or a solution's box would stand in for it
            if blank_answers:
                return {"prompt": fields.prompt(row | named)}
            raise ValueError(f"`{self.config.columns['answer']}` is blank")
        hidden = {alias: None for ours in named for alias in _ALIASES.get(ours, ())}
        return safety_rows.with_request(row | hidden | named)


def _kind(row: Row) -> int:
    return 0 if labelled.trace_format(row) else 1 if unlabelled.has_solutions(row) else 2


def _problems(row: Row) -> list[Problem]:
    return [unlabelled.problem(row)]


def _unwrapped(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Some tools save their rows as `{"data": [...]}`."""
    for place, row in rows:
        inner = row.get("data") if isinstance(row, dict) and not _HEADERS & {*map(column_name, row)} else None
        if isinstance(inner, list):
            yield from ((f"{place}, row {number}", value) for number, value in enumerate(inner, 1))
        else:
            yield place, row


def _at(row: Row, path: str) -> Any:
    if column_name(path) in row:
        return row[column_name(path)]
    first, *rest = path.split(".")
    try:
        value = row[column_name(first)]
        for key in rest:
            value = fields.unpacked(value)
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"no `{path}`; the row has {sorted(row)}") from None
    return value


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return "not UTF-8 text, or half of a surrogate pair. Save the file as UTF-8."
    if isinstance(error, ValidationError):
        return describe(error)
    if isinstance(error, KeyError):
        return f"`{error.args[0]}` is missing"
    return str(error) if isinstance(error, ValueError) else f"a value has the wrong shape ({error})"
