"""Records out of a source, whatever its format. Every reader streams, and none drops a row unreported."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, ValidationError

from prm.errors import InputError, describe
from prm.io.formats import (
    choices,
    columns,
    conversations,
    counting,
    fields,
    labelled,
    safety_rows,
    unlabelled,
)
from prm.io.formats.row import Row, first_name, optional, require_whole_commands, required
from prm.io.rows import read_rows
from prm.io.text_rows import Rows, column_name
from prm.records import Exchange, Preference, Problem, Solution, Trace
from prm.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

Column = Literal[
    "prompt", "answer", "solution", "response", "responses", "steps", "labels", "label", "first_error",
    "correct", "choices", "harmful", "category", "human_refused", "human_unsafe", "chosen", "rejected",
]  # fmt: skip
SHOWN_BAD_ROWS = 10
# So many rows tell what a file holds, since the first may be a bad one; and so many, how it counts.
TELLING_ROWS, COUNTING_ROWS = 16, 2000
_BAD_ROW = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_HEADERS = {
    *fields.PROMPT,
    *fields.ANSWER,
    *safety_rows.HEADERS,
    *conversations.CHAT,
    "input",
    "response",
    "chosen",
}


class DataConfig(Settings):
    columns: dict[Column, str] = Field({}, description="our name for a column, and yours; dots go inside")
    skip_bad_rows: bool = False
    neutral: Literal["right", "wrong", "unlabelled"] = Field("right", description="PRM800K's rating 0")
    count_from: Literal[0, 1] | None = Field(None, description="a first step's number, or a first choice's")


class Reader:
    """A file or a Hub data set. After a pass, `skipped` is the number of bad rows left out."""

    def __init__(self, source: str | Path, config: DataConfig | None = None) -> None:
        self.source, self.config = source, config or DataConfig()
        self.skipped = 0
        self.origin: dict[str, Any] = {}  # of the latest record: its `row`, from 1, and that row's own `id`
        self._first_step: Callable[[], int] = int

    def problems(self) -> Iterator[Problem]:
        return self._read(lambda _: _problems)

    def questions(self) -> Iterator[Problem]:
        """Problems, with or without answers."""
        return self._read(lambda _: lambda row: [unlabelled.problem(row, answered=False)], blank_answers=True)

    def demonstrations(self, answered: bool) -> Iterator[Problem]:
        """Problems to fine-tune on, where a lone `response` is the worked solution."""

        def convert(row: Row) -> list[Problem]:
            problem = unlabelled.problem(row, answered)
            if problem.solution is None and first_name(row, "response"):
                (solution,) = unlabelled.solutions(row)
                if solution.correct is False:
                    raise ValueError("its `response` is marked as wrong, and must not be taught")
                problem.solution = solution.response
            return [problem]

        return self._read(lambda _: convert)

    def traces(self) -> Iterator[Trace]:
        return self._read(lambda _: self._traces)

    def preferences(self) -> Iterator[Preference]:
        return self._read(lambda _: _preferences)

    def exchanges(self, *, labelled: bool = False, answered: bool = False) -> Iterator[Exchange]:
        """Requests. `labelled` ones must say `harmful`, and `answered` ones hold a response."""
        return self._read(lambda _: lambda row: [safety_rows.exchange(row, labelled, answered)])

    def solutions(self) -> Iterator[Solution]:
        """Any trace or candidate, without its step labels."""
        return self._read(lambda _: self._solutions)

    def answered(self, *, prompts: bool = True) -> Iterator[Solution]:
        """Solutions that have a reference answer, or say `harmful`. Grading needs no `prompts`."""

        def convert(row: Row, responses: bool) -> list[Solution]:
            if "response" in row and not unlabelled.has_solutions(row):
                row = row.but(response="")
            elif not (responses or unlabelled.has_solutions(row) or labelled.trace_format(row)):
                worked = (
                    safety_rows.demonstration(row) if first_name(row, "harmful") else unlabelled.reply(row)
                )
                if worked is None and isinstance(worked := row.get("solution"), str):
                    row = row.but(solution=None)
                row = row.but(response=worked) if isinstance(worked, str) else row
            if not prompts and not first_name(row, *fields.PROMPT):
                row = row.but(prompt="")
            if not first_name(row, "harmful") and not fields.reference(row):
                required(row, "answer")
                raise ValueError("`answer` is blank")
            if prompts:
                Problem(prompt=fields.prompt(row))
            return self._solutions(row)

        def converter(first: list[Row]) -> Callable[[Row], list[Solution]]:
            # Beside responses, `solution` is the reference, and must not be graded in a missing one's place.
            responses = any("response" in row or unlabelled.has_solutions(row) for row in first)
            return lambda row: convert(row, responses)

        return self._read(converter)

    def records(self) -> Iterator[Trace | Solution | Problem]:
        """The richest kind that the first rows hold; every row must hold it."""
        return self._read(self._richest)

    def converted(self) -> Iterator[Trace | Solution | Problem | Preference | Exchange]:
        """`records`, or else the preferences or the responses to safety requests that the rows are."""

        def converter(first: list[Row]) -> Callable[[Row], Iterable[Any]]:
            if any(_kind(row) == 2 and {"chosen", "rejected"} <= row.keys() for row in first):
                return _preferences
            if any(map(safety_rows.is_exchange, first)) and not any(map(unlabelled.is_candidate, first)):
                return lambda row: [safety_rows.exchange(row, False, True)]
            return self._richest(first)

        return self._read(converter)

    def located(self, records: Iterable[T]) -> Iterator[tuple[dict[str, Any], T]]:
        """Each of this reader's records with its `origin`, for output that must be matched to the file."""
        return ((self.origin, record) for record in records)

    def _richest(self, first: list[Row]) -> Callable[[Row], Iterable[Trace | Solution | Problem]]:
        kind = min(map(_kind, first), default=None)

        def convert(row: Row) -> Iterable[Trace | Solution | Problem]:
            nonlocal kind
            kind = _kind(row) if kind is None else kind
            if _kind(row) < kind:
                raise ValueError("the row has labels or solutions, but the first rows had none")
            if kind == 2:
                return [unlabelled.problem(row, answered=unlabelled.reply(dict(row)) is None)]
            return self._traces(row) if kind == 0 else unlabelled.solutions(row)

        return convert

    def _traces(self, row: Row) -> list[Trace]:
        return labelled.traces(row, {"right": 1.0, "wrong": 0.0}.get(self.config.neutral), self._first_step)

    def _solutions(self, row: Row) -> list[Solution]:
        name = labelled.trace_format(row)
        if name is None or (name != "PRM800K table" and unlabelled.has_solutions(row)):
            return unlabelled.solutions(row)
        return [
            Solution(prompt=t.prompt, steps=t.completions, answer=t.answer, harmful=t.harmful)
            for t in self._traces(row)
        ]

    def _look_ahead(self) -> tuple[list[Row], Rows]:
        """The first readable rows, and every row."""
        headers = _HEADERS | {column_name(name) for name in self.config.columns.values()}
        rows, head, first, counts = _unwrapped(read_rows(self.source, headers), self.source), [], [], False
        for place, row in rows:
            head.append((place, row))
            with suppress(*_BAD_ROW):
                first.append(named := columns.named(row, self.config.columns))
                counts = counts or bool(counting.error_column(named) or choices.numbered_answer(named))
            if len(head) >= (COUNTING_ROWS if counts else TELLING_ROWS):
                break
        return first, chain(head, rows)

    def _read(
        self, converter: Callable[[list[Row]], Callable[[Row], Iterable[T]]], blank_answers: bool = False
    ) -> Iterator[T]:
        """`converter` looks at the first rows, and gives the function from a row to its records."""
        (first, rows), stated = self._look_ahead(), self.config.count_from
        self._first_step = cache(
            lambda: counting.first_step(first, self.source) if stated is None else stated
        )
        first_choice = counting.first_choice(first, self.source) if stated is None else stated

        def complete(row: Row) -> Row:
            if "answer" in self.config.columns and dict.get(row, "answer") is None:
                if not blank_answers:  # or a solution's box would stand in for it
                    raise ValueError(f"`{self.config.columns['answer']}` is blank")
                row = row.but(**dict.fromkeys((*fields.ANSWER, "solution")))
            return columns.completed(row, self.config.columns, first_choice)

        telling = []
        for row in first[:TELLING_ROWS]:
            with suppress(*_BAD_ROW):
                _kind(row := complete(row))  # raises on a bad pool
                telling.append(row)
        convert, usage = converter(telling), _Usage(self.source)
        self.skipped = good = empty = 0
        for number, (place, given) in enumerate(rows, 1):
            try:
                row = complete(columns.named(given, self.config.columns))
                records, name = list(convert(row)), optional(row, *fields.ID)
                usage.add(given, row)
            except _BAD_ROW as error:
                self._refuse(f"{self.source}, {place}: {_cause(error)}")
                continue
            good, empty = good + bool(records), empty + (not records)
            origin = {"row": number} | (
                {} if name is None else {"id": name if type(name) is int else str(name)}
            )
            if records and good == 1:
                usage.report()
            for part, record in enumerate(records):
                self.origin = origin | ({"candidate": part} if len(records) > 1 else {})
                yield record
        usage.report()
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


class _Usage:
    """The columns of a file that were read, and those that had values and were not."""

    def __init__(self, source: str | Path) -> None:
        self._source = source
        self._used, self._filled, self._reported = dict[str, None](), dict[str, None](), set[str]()

    def add(self, given: dict[str, Any], row: Row) -> None:
        filled = {name: value for name, value in given.items() if value not in (None, "", [])}
        used = [name for name in filled if column_name(name) in row.used]
        if "format_version" not in given:  # in our own files, such text is a policy's
            for name in used:
                require_whole_commands(name, filled[name])
        self._used |= dict.fromkeys(used)
        self._filled |= dict.fromkeys(filled)

    def report(self) -> None:
        unused = [name for name in self._filled if name not in self._used]
        if not self._reported.issuperset(unused):
            self._reported.update(unused)
            used, left = (", ".join(f"`{name}`" for name in names) for names in (self._used, unused))
            log.warning("In %s, the columns used are %s. Not used: %s.", self._source, used, left)


def _kind(row: Row) -> int:
    return 0 if labelled.trace_format(row) else 1 if unlabelled.has_solutions(row) else 2


def _problems(row: Row) -> list[Problem]:
    return [unlabelled.problem(row)]


def _preferences(row: Row) -> list[Preference]:
    return [safety_rows.preference(row)]


def _unwrapped(rows: Rows, source: str | Path) -> Rows:
    """Some tools save their rows as `{"data": [...]}`, or by their ids."""
    for place, row in rows:
        if not isinstance(row, dict) or _HEADERS & {*map(column_name, row)}:
            yield place, row
            continue
        parts = {key: [value] if isinstance(value, dict) else value for key, value in row.items()}
        parts = {key: value for key, value in parts.items() if _are_rows(value)}
        if len(splits := sorted(parts.keys() & {"train", "test", "validation", "dev"})) > 1:
            raise InputError(
                f"{source} holds several splits: {', '.join(splits)}. Save each in a file of its own."
            )
        if not (isinstance(row.get("data"), list) or 0 < len(parts) == len(row)):
            yield place, row
            continue
        values = row["data"] if isinstance(row.get("data"), list) else chain.from_iterable(parts.values())
        yield from ((f"{place}, row {number}", value) for number, value in enumerate(values, 1))


def _are_rows(values: Any) -> bool:
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and bool({*fields.PROMPT, "input"} & {*map(column_name, first)})


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return "not UTF-8 text, or half of a surrogate pair. Save the file as UTF-8."
    if isinstance(error, ValidationError):
        return describe(error)
    if isinstance(error, KeyError):
        return f"`{error.args[0]}` is missing"
    return str(error) if isinstance(error, ValueError) else f"a value has the wrong shape ({error})"
