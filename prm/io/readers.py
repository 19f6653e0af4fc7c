"""Records out of a source, whatever its format. Every reader streams, and none drops a row unreported."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from pydantic import ValidationError

from prm.errors import InputError, describe
from prm.io.formats import (
    choices,
    columns,
    counting,
    fields,
    labelled,
    runs,
    safety_rows,
    unlabelled,
)
from prm.io.formats.row import RUN, Row, first_name, required
from prm.io.formats.safety_rows import SafetyTrace
from prm.io.other_columns import OtherColumns
from prm.io.rows import Data, read_rows
from prm.io.text_rows import Rows, column_name
from prm.io.trl import as_trl
from prm.records import Preference, Problem, Record, Segment, Trace, is_step, json_line
from prm.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Record)

Column = Literal[
    "prompt", "answer", "solution", "response", "responses", "steps", "labels", "label", "first_error",
    "correct", "choices", "harmful", "category", "human_refused", "human_unsafe", "chosen", "rejected",
    "messages",
]  # fmt: skip
SHOWN_BAD_ROWS = 10
# So many rows tell what a file holds, since the first may be a bad one; and so many, how it counts.
TELLING_ROWS, COUNTING_ROWS = 16, 2000
_BAD_ROW = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_HEADERS = {
    *fields.PROMPT,
    *fields.ANSWER,
    *safety_rows.HEADERS,
    *runs.COLUMNS,
    "input",
    "response",
    "chosen",
}


class DataConfig(Settings):
    columns: dict[Column, str] = {}
    """Your file's names for the columns that we read, such as `{prompt: task}`. A name with dots reaches into
    a nested value, as in `meta.gold.0`."""
    group: str | None = None
    """A column whose rows belong together. When `prm run` holds out test and validation problems, rows with
    the same value stay in the same part, so a part may be a little larger than you asked. Case is ignored,
    and a row with an empty cell stands alone. It does not apply to `problems.test_file`."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be read, instead of stopping. The first ten are shown, and all are counted.
    Broken JSON inside an array, or an open quotation mark in a CSV, still stops the command."""
    neutral: Literal["right", "wrong", "unlabelled"] = "right"
    """What a step's rating of 0 means, in a file that rates steps as 1, 0 or -1."""
    count_from: Literal[0, 1] | None = None
    """The number that the file gives to its first step, or to its first choice. Set it only if the rows do
    not show how they count."""
    remove: re.Pattern[str] | None = None
    """A regular expression whose matches are cut from every step and response. For example, `<<[^<>]*>>`
    removes GSM8K's calculator notes."""


class Reader:
    """Reads data as records. After a pass, `skipped` is the number of bad rows left out.

    With `own_task`, the user's task judges the records: they keep their whole rows, and need no answers.
    With `environment`, they need no prompts either.
    """

    def __init__(
        self, data: Data, config: DataConfig | None = None, own_task: bool = False, environment: bool = False
    ) -> None:
        self._data, self.config, self._own_task = data, config or DataConfig(), own_task
        self.source, self.skipped, self._environment = data_name(data), 0, environment
        self.origin: dict[str, Any] = {}  # of the latest record: its `row`, from 1, and that row's own `id`
        self._first_step: Callable[[], int] = int

    def problems(self) -> Iterator[Problem]:
        return self._read(lambda _: _problems, needs_answer=lambda _: True)

    def questions(self) -> Iterator[Problem]:
        """Problems, with or without answers."""
        return self._read(lambda _: _problems, blank_answers=True)

    def demonstrations(self, answered: bool) -> Iterator[Problem]:
        """Problems to fine-tune on, where a lone `response` is the worked solution."""

        def convert(row: Row) -> list[Problem]:
            problem = unlabelled.problem(row)
            if RUN in row and runs.has_failed(row):
                raise ValueError("the run has failed, so it must not be used for fine-tuning")
            if problem.solution is None and first_name(row, "response"):
                (solution,) = unlabelled.solutions(row)
                if solution.correct is False or dict.get(row, "outcome") == "wrong":
                    raise ValueError(
                        "its `response` is marked as wrong, so it must not be used for fine-tuning"
                    )
                problem.solution = solution.response
            if isinstance(writer := row.get("labelled_by"), str):
                problem.labelled_by = writer
            return [problem]

        return self._read(lambda _: convert, needs_answer=lambda _: answered)

    def traces(self, or_runs: bool = False) -> Iterator[Trace]:
        """Labelled ones. With `or_runs`, an agent's run needs only its outcome."""

        def convert(row: Row) -> list[Trace]:
            found = unlabelled.solutions(row) if or_runs and _kind(row) == 1 else []
            if not (found and all(one.is_run for one in found)):
                return self._traces(row)
            if any(one.correct is None for one in found):
                raise ValueError(
                    "the run has no outcome, such as `reward` or `correct`, and no `step_labels`"
                )
            return [one.model_copy(update={"labels": [None] * len(one.steps)}) for one in found]

        return self._read(lambda _: convert)

    def preferences(self) -> Iterator[Preference]:
        return self._read(lambda _: _preferences)

    def exchanges(self, *, labelled: bool = False, answered: bool = False) -> Iterator[SafetyTrace]:
        """Requests. `labelled` ones must say `harmful`, and `answered` ones hold a response."""
        return self._read(lambda _: lambda row: [safety_rows.exchange(row, labelled, answered)])

    def solutions(self) -> Iterator[Trace]:
        """Any trace or candidate, without its step labels."""
        return self._read(lambda _: self._solutions, whole_chats=True)

    def to_score(self) -> Iterator[tuple[Trace, bool]]:
        """Each, and whether its row says `finished`. A run's outcome is not read, so any scale will do."""
        finished = False

        def convert(row: Row) -> list[Trace]:
            nonlocal finished
            finished = fields.is_boolean(dict.get(row, "finished")) and bool(fields.flag(row["finished"], ""))
            return [runs.bare(row)] if RUN in row else self._solutions(row)

        return ((trace, finished) for trace in self._read(lambda _: convert, whole_chats=True))

    def candidates(self) -> Iterator[Trace]:
        """Any trace or candidate, with the labels that it has."""
        return self._read(
            lambda _: lambda row: self._traces(row) if _kind(row) == 0 else unlabelled.solutions(row)
        )

    def answered(self, *, prompts: bool = True) -> Iterator[Trace]:
        """Solutions that have a reference answer, or say `harmful`. Grading needs no `prompts`."""

        def convert(row: Row, responses: bool) -> list[Trace]:
            if RUN in row:
                if not self._own_task:
                    raise ValueError(
                        "this is an agent's run, and only its `environment=` can judge it. Without an "
                        "environment, give the file to `prm train`, which learns from the runs' own "
                        "outcomes"
                    )
                return self._solutions(row)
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
            if prompts:
                Problem(prompt=fields.prompt(row))
            return self._solutions(row)

        def converter(first: list[Row]) -> Callable[[Row], list[Trace]]:
            # Beside responses, `solution` is the reference, and must not be graded in a missing one's place.
            responses = any("response" in row or unlabelled.has_solutions(row) for row in first)
            return lambda row: convert(row, responses)

        return self._read(converter, needs_answer=lambda _: True)

    def records(self) -> Iterator[Trace | Problem]:
        """The richest kind that the first rows hold; every row must hold it."""
        return self._read(self._richest, _is_bare_problem)

    def converted(self) -> Iterator[Record]:
        """`records`, or else the preferences or the responses to safety requests that the rows are."""

        def converter(first: list[Row]) -> Callable[[Row], Iterable[Any]]:
            if any(_kind(row) == 2 and {"chosen", "rejected"} <= row.keys() for row in first):
                return _preferences
            if any(map(safety_rows.is_exchange, first)) and not any(map(unlabelled.is_candidate, first)):
                return lambda row: [safety_rows.exchange(row, False, True)]
            return self._richest(first)

        return self._read(converter, _is_bare_problem)

    def located(self, records: Iterable[T]) -> Iterator[tuple[dict[str, Any], T]]:
        """Each of this reader's records with its `origin`, for output that must be matched to the file."""
        return ((self.origin, record) for record in records)

    def _richest(self, first: list[Row]) -> Callable[[Row], Iterable[Trace | Problem]]:
        kind = min(map(_kind, first), default=None)

        def convert(row: Row) -> Iterable[Trace | Problem]:
            nonlocal kind
            kind = _kind(row) if kind is None else kind
            if _kind(row) < kind:
                raise ValueError(
                    "the row has labels or solutions, but the first rows had none. Put each kind of row in "
                    "a file of its own"
                )
            if kind == 2:
                return [unlabelled.problem(row)]
            return self._traces(row) if kind == 0 else unlabelled.solutions(row)

        return convert

    def _traces(self, row: Row) -> list[Trace]:
        return labelled.traces(row, {"right": 1.0, "wrong": 0.0}.get(self.config.neutral), self._first_step)

    def _solutions(self, row: Row) -> list[Trace]:
        name = labelled.trace_format(row)
        if name is None or (name != "PRM800K table" and unlabelled.has_solutions(row)):
            return unlabelled.solutions(row)
        return [Trace.of(trace, segments=trace.segments) for trace in self._traces(row)]

    def _look_ahead(self) -> tuple[list[Row], Rows]:
        """The first readable rows, and every row."""
        headers = _HEADERS | {column_name(name) for name in self.config.columns.values()}
        rows, head, first, counts = _unwrapped(read_rows(self._data, headers), self.source), [], [], False
        for place, row in rows:
            head.append((place, row))
            with suppress(*_BAD_ROW):
                first.append(named := columns.named(row, self.config.columns))
                counts = counts or bool(
                    counting.error_column(runs.as_steps(named)) or choices.numbered_answer(named)
                )
            if len(head) >= (COUNTING_ROWS if counts else TELLING_ROWS):
                break
        return first, chain(head, rows)

    def _read(
        self,
        converter: Callable[[list[Row]], Callable[[Row], Iterable[T]]],
        needs_answer: Callable[[Any], bool] = lambda _: False,
        blank_answers: bool = False,
        whole_chats: bool = False,
    ) -> Iterator[T]:
        """`converter` looks at the first rows, and gives the function from a row to its records.

        With `whole_chats`, a conversation with several replies is a run, even without tools.
        """
        (first, rows), stated = self._look_ahead(), self.config.count_from
        others = OtherColumns(self.source, first, self._own_task, self.config.group)
        self._first_step = cache(
            lambda: (
                counting.first_step(list(map(runs.as_steps, first)), self.source)
                if stated is None
                else stated
            )
        )
        first_choice = counting.first_choice(first, self.source) if stated is None else stated

        of_runs = any(runs.tells_of_runs(row, whole_chats) for row in first[:TELLING_ROWS])

        def complete(row: Row) -> Row:
            if "answer" in self.config.columns and dict.get(row, "answer") is None:
                if not blank_answers:  # or a solution's box would stand in for it
                    raise ValueError(f"`{self.config.columns['answer']}` is blank")
                row = row.but(**dict.fromkeys((*fields.ANSWER, "solution")))
            if others.structured_answer(row) is not None:
                row = row.but(answer=None)
            if self._environment and not first_name(row, *fields.PROMPT, *runs.COLUMNS):
                row = row.but(prompt=json_line(dict(row)))  # which tells it from the others
            row = columns.completed(
                row, self.config.columns, first_choice, of_runs or runs.tells_of_runs(row, whole_chats)
            )
            if of_runs and not first_name(row, RUN, *fields.PROMPT):
                raise ValueError(
                    "the file holds agents' runs, but this row has no message from the assistant"
                )
            return row

        telling = []
        for row in first[:TELLING_ROWS]:
            with suppress(*_BAD_ROW):
                _kind(row := complete(row))  # raises on a bad pool
                telling.append(row)
        convert = converter(telling)
        self.skipped = good = empty = 0
        for number, (place, given) in enumerate(rows, 1):
            try:
                row = complete(named := columns.named(given, self.config.columns))
                origin = {"row": number} | others.attach(
                    records := list(convert(row)), given, named, row.used
                )
                if any(needs_answer(one) and not cast(Trace, one).problem.verifiable for one in records):
                    required(row, "answer")
                    raise ValueError("`answer` is blank")
            except _BAD_ROW as error:
                self._refuse(f"{self.source}, {place}: {_cause(error)}")
                continue
            good, empty = good + bool(records), empty + (not records)
            if records and good == 1:
                others.report()
            for part, record in enumerate(records):
                if (markup := self.config.remove) and isinstance(record, Trace):
                    record.segments = [_without(markup, one) for one in record.segments]
                    record.response = record.response and markup.sub("", record.response)
                self.origin = origin | ({"candidate": part} if len(records) > 1 else {})
                yield record
        others.report()
        if self.skipped:
            log.warning("Skipped %d bad rows of %s.", self.skipped, self.source)
        if empty:
            log.warning("%d rows of %s hold no rated step, and are left out.", empty, self.source)
        if not good:
            raise InputError(f"{self.source} holds no {'usable ' if self.skipped + empty else ''}rows.")

    def _refuse(self, message: str) -> None:
        if not self.config.skip_bad_rows:
            raise InputError(message) from None
        self.skipped += 1
        if self.skipped <= SHOWN_BAD_ROWS:
            log.warning("Skipping %s", message)


def _without(markup: re.Pattern[str], segment: Segment) -> Segment:
    if isinstance(segment, str):
        return markup.sub("", segment)
    return segment.model_copy(update={"content": markup.sub("", segment.content)} if is_step(segment) else {})


def _kind(row: Row) -> int:
    return 0 if labelled.trace_format(row) else 1 if unlabelled.has_solutions(row) else 2


def data_name(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the given data"


def _is_bare_problem(record: Record) -> bool:
    return isinstance(record, Problem) and not (record.solution or record.turns)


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


def converted_lines(reader: Reader, to: Literal["ours", "trl"]) -> Iterator[str]:
    """Only a labelled row is marked as ours, so in any other, more columns could change how it is read."""
    if to == "trl":
        return map(json_line, as_trl(reader.traces()))
    return map(_converted_line, reader.converted())


def _converted_line(record: Record) -> str:
    if not record.__dict__.get("labels"):
        is_run = isinstance(record, Trace) and record.is_run  # its task decides what is held out with it
        kept = "prefill", *["task_id"] * is_run  # without its prefill, all of a response would be taught
        record.columns = {name: one for name, one in record.columns.items() if column_name(name) in kept}
    return record.line(exclude_none=True)
