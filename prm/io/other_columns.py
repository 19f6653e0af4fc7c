"""The columns that we do not read: they travel with a row's records, and the user is told which they are."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from prm.io.formats import fields, runs
from prm.io.formats.row import Row, first_name, require_whole_commands
from prm.io.text_rows import column_name
from prm.records import Problem, Record, Trace, with_columns

log = logging.getLogger(__name__)

_FIELDS = {*Problem.model_fields, *Trace.model_fields, *fields.RESPONSES, *fields.CORRECT, "tools"}
_OWN_NAMES = _FIELDS - {"category", "rank", "solution", "prefill"}


class OtherColumns:
    """For one pass over data that begins with the rows `first`. With `own_task`, whole rows are kept."""

    def __init__(self, source: str, first: Sequence[Row], own_task: bool, group: str | None) -> None:
        self._source, self._own_task, self._group = source, own_task, column_name(group or "")
        self._unanswered = not any(first_name(row, *fields.ANSWER) for row in first)
        # Some files wrap each plain answer in a list.
        self._wrapped = all(
            len(one) == 1 for row in first if isinstance(one := dict.get(row, "answer"), list)
        )
        self._used, self._filled, self._reported = dict[str, None](), dict[str, None](), set[str]()

    def structured_answer(self, row: Row) -> Any:
        """One that is a list or an object, where a task of the user's may have use for it."""
        answer, ours = dict.get(row, "answer"), "format_version" in row
        plain = self._wrapped and not ours and isinstance(answer, list) and len(answer) == 1
        return (
            row["answer"]
            if isinstance(answer, list | dict) and (self._own_task or ours) and not plain
            else None
        )

    def attach(
        self, records: Sequence[Any], given: dict[str, Any], row: Row, read: set[str]
    ) -> dict[str, Any]:
        """Gives the records of a row its columns that were not `read`. Returns its `id`, if it has one."""
        answer, written = self.structured_answer(row), given.get("answer")
        name = next((key for key in given if column_name(key) in fields.ID and given[key] is not None), None)
        columns, of_run = self._columns(given, read, len(records)), any(map(_is_run, records))
        if of_run:  # the record has these, and they would make each run a problem of its own
            told = read & {*runs.COLUMNS, *runs.OUTCOME}
            columns = {key: value for key, value in columns.items() if column_name(key) not in told}
        for record in records:
            record.columns = dict(columns)
            record.own_task = self._own_task and (self._unanswered or bool(columns.keys() - {name}))
            if answer is not None:
                record.answer = answer
            elif self._own_task and isinstance(written, str | list) and written != record.get("answer"):
                record.columns["answer"] = written
        # Our own files hold a policy's text, and their problems' columns.
        if not (self._own_task or "format_version" in given):
            known = {column_name(name or ""), self._group, *["task_id"] * of_run}
            self._note(given, read | known, typed=not of_run)
        return {"id": given[name] if type(given[name]) is int else str(given[name])} if name else {}

    def report(self) -> None:
        unused = [name for name in self._filled if name not in self._used]
        if not self._reported.issuperset(unused):
            self._reported.update(unused)
            used, left = (", ".join(f"`{name}`" for name in names) for names in (self._used, unused))
            log.warning("In %s, the columns used are %s. Not used: %s.", self._source, used, left)

    def _columns(self, given: dict[str, Any], read: set[str], records: int) -> dict[str, Any]:
        ours = _OWN_NAMES if "format_version" in given else read & _OWN_NAMES if self._own_task else read
        return {
            name: value
            for name, value in given.items()
            if column_name(name) not in ours
            and (value is not None or (self._own_task and name not in _OWN_NAMES))
            # A list with an entry for each candidate would be repeated in the output of them all.
            and (self._own_task or not (isinstance(value, list) and len(value) == records > 1))
        }

    def _note(self, given: dict[str, Any], read: set[str], typed: bool) -> None:
        """Nobody has `typed` a log, so a control character in one is a terminal's, and no slip in LaTeX."""
        for name, value in given.items():
            if value not in (None, "", []):
                self._filled[name] = None
                if column_name(name) in read:
                    self._used[name] = None
                    if typed:
                        require_whole_commands(name, value)


def _is_run(record: Any) -> bool:
    return record.is_run if isinstance(record, Trace) else isinstance(record, Problem) and bool(record.turns)


def output_row(
    origin: dict[str, Any], found: dict[str, Any], record: Record, taken: Collection[str] = ()
) -> dict[str, Any]:
    """Where a record came from, what was found of it, and its other columns."""
    columns = {name: value for name, value in record.columns.items() if name != "id" or "id" not in origin}
    return with_columns(origin | found, columns, taken)
