"""A label file that grows in the problems' order, and the journal that lets a killed run go on.

A finished problem is first committed to the journal, then appended to the file once those before it are, and
only then struck from the journal. So the file's end can always be written again.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from prm.errors import InputError, PRMError
from prm.labelling.labeller import Labelled
from prm.labelling.summary import LabelSummary
from prm.settings import differences

JOURNAL_FORMAT_VERSION = 1


class _State(BaseModel):
    format_version: int = JOURNAL_FORMAT_VERSION
    settings: dict[str, Any]
    written: int = 0  # problems in the file
    size: int = 0  # its bytes
    summary: LabelSummary = LabelSummary()  # of every finished problem, in the file or not yet


class Journal:
    def __init__(self, db: sqlite3.Connection, out: Path, settings: dict[str, Any]) -> None:
        self._db, self._out = db, out
        self._state = _State(settings=settings)
        stored = db.execute("SELECT state FROM run").fetchone()
        if stored and out.exists():
            self._resume(json.loads(stored[0]))
        elif out.exists():
            raise InputError(f"{out} already exists. Name another output, or remove it.")
        else:  # new, or the file was removed in order to start again
            with db:
                db.execute("DELETE FROM waiting")
                self._save()
            out.touch()
        self._append()

    @property
    def summary(self) -> LabelSummary:
        return self._state.summary

    def unfinished(self, total: int) -> Iterator[int]:
        waiting = {number for (number,) in self._db.execute("SELECT number FROM waiting")}
        total = max(total, max(waiting, default=0))  # or what waits would never reach the file
        return (number for number in range(self._state.written, total) if number not in waiting)

    def add(self, results: Sequence[Labelled]) -> None:
        rows = [(r.number, "".join(t.model_dump_json() + "\n" for t in r.traces).encode()) for r in results]
        with self._db:
            self._db.executemany("INSERT INTO waiting VALUES (?, ?)", rows)
            self._state.summary = sum((result.summary for result in results), self._state.summary)
            self._save()
        self._append()

    def _resume(self, stored: dict[str, Any]) -> None:
        if stored["format_version"] > JOURNAL_FORMAT_VERSION:
            raise InputError(f"{self._out} was written by a newer release: upgrade stepwise-prm.")
        state = _State.model_validate(stored)
        if not state.summary.problems and not self._out.stat().st_size:
            return  # nothing is there to be mixed with
        if changed := differences(state.settings, self._state.settings):
            raise InputError(
                f"{self._out} holds labels made with other settings: {'; '.join(changed)}. Use another --out."
            )
        self._state = state

    def _append(self) -> None:
        state, changed = self._state, InputError(f"{self._out} has been changed since. Use another --out.")
        written, size = state.written, state.size
        with self._out.open("r+b") as file:
            if file.seek(0, os.SEEK_END) < size:
                raise changed
            file.seek(size)
            for number, lines in self._db.execute("SELECT number, lines FROM waiting ORDER BY number"):
                if number != written:
                    break
                if not lines.startswith(present := file.read(len(lines))):
                    raise changed
                file.write(lines[len(present) :])
                written, size = written + 1, size + len(lines)
            if file.read(1):
                raise changed
            if written == state.written:
                return
            file.flush()
            os.fsync(file.fileno())
        with self._db:
            self._db.execute("DELETE FROM waiting WHERE number < ?", [written])
            state.written, state.size = written, size
            self._save()

    def _save(self) -> None:
        self._db.execute("REPLACE INTO run VALUES (0, ?)", [self._state.model_dump_json()])


def journal_path(out: Path) -> Path:
    return out.with_name(out.name + ".journal")


def check_output(out: Path) -> None:
    if out.exists() and not (out.is_file() and journal_path(out).exists()):
        raise InputError(f"{out} already exists, and has no journal to go on from. Name another output.")


@contextmanager
def open_journal(out: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """Locked against a second command. A run that finishes no problem leaves nothing."""
    check_output(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(journal_path(out), timeout=0)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"Cannot write {out}: {error}") from None
    try:
        with closing(connection) as db:
            db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS run (id INTEGER PRIMARY KEY, state TEXT);"
                "CREATE TABLE IF NOT EXISTS waiting (number INTEGER PRIMARY KEY, lines BLOB); COMMIT;"
            )
            journal = Journal(db, out, settings)
            try:
                yield journal
            finally:
                if not journal.summary.problems:
                    discard(out)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"Another command is writing {out}.") from None
        raise PRMError(f"Cannot use {journal_path(out)}: {error}.") from None


def discard(out: Path) -> None:
    out.unlink()
    journal_path(out).unlink()
