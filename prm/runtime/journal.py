"""A file that grows in the order of a job's pieces, and the journal that lets a killed job go on.

A finished piece is first committed to the journal, then appended to the file once those before it are, and
only then struck from the journal. So the file's end can always be written again.
"""

import logging
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from prm.errors import InputError, PRMError
from prm.io.files import writing
from prm.runtime.resuming import differences, held, parse_record, require_same, scratch

log = logging.getLogger(__name__)

JOURNAL_FORMAT_VERSION = 1

T = TypeVar("T")
# True replaces only work that had other settings.
Overwrite = bool | Literal["always"]


class _State(BaseModel):
    format_version: int = JOURNAL_FORMAT_VERSION
    settings: dict[str, Any]
    written: int = 0  # pieces in the file
    size: int = 0  # its bytes
    checksum: int | None = None  # of them
    summary: dict[str, Any] = {}  # of every finished piece, in the file or not yet


class Journal:
    def __init__(
        self, db: sqlite3.Connection, out: Path, settings: dict[str, Any], overwrite: Overwrite
    ) -> None:
        self._db, self._out = db, out
        self._state = _State(settings=settings)
        self._changed = InputError(
            f"{out} has been changed since this job wrote it, so the job cannot resume. Restore or remove "
            "it, or use another `out=`."
        )
        row = db.execute("SELECT state FROM run").fetchone()
        stored = row and _State(**parse_record(row[0], journal_path(out), JOURNAL_FORMAT_VERSION))
        if stored and overwrite and (overwrite == "always" or differences(stored.settings, settings)):
            out.unlink(missing_ok=True)
        if stored and out.exists():
            self._resume(stored)
        elif out.exists():
            raise InputError(f"{out} already exists. Name another output, or remove it.")
        else:  # new, or the file was removed in order to start again
            with db:
                db.execute("DELETE FROM waiting")
                self._save()
            out.touch()
        self._append()

    @property
    def summary(self) -> dict[str, Any]:
        return self._state.summary

    @property
    def finished(self) -> int:
        return self._state.written + int(self._db.execute("SELECT count(*) FROM waiting").fetchone()[0])

    def unfinished(self, total: int) -> Iterator[int]:
        waiting = {number for (number,) in self._db.execute("SELECT number FROM waiting")}
        total = max(total, max(waiting, default=0))  # or what waits would never reach the file
        return (number for number in range(self._state.written, total) if number not in waiting)

    def add(self, pieces: Mapping[int, Iterable[str]], summary: dict[str, Any]) -> None:
        """Each piece's lines, by its number; and the summary that counts them too."""
        rows = [(number, "".join(f"{line}\n" for line in lines).encode()) for number, lines in pieces.items()]
        with self._db:
            self._db.executemany("INSERT INTO waiting VALUES (?, ?)", rows)
            self._state.summary = summary
            self._save()
        self._append()

    def _resume(self, stored: _State) -> None:
        now, self._state = self._state, stored
        if not self.finished and not self._out.stat().st_size:
            self._state = now  # nothing is there to be mixed with
            return
        require_same(
            stored.settings,
            now.settings,
            f"{self._out} holds work done with other settings",
            ", or remove it",
        )
        checksum = 0
        with self._out.open("rb") as file:
            while block := file.read(min(2**20, stored.size - file.tell())):
                checksum = zlib.crc32(block, checksum)
            if file.tell() < stored.size or stored.checksum not in (None, checksum):
                raise self._changed
        stored.checksum = checksum

    def _append(self) -> None:
        state = self._state
        written, size, checksum = state.written, state.size, state.checksum or 0
        with writing(self._out), self._out.open("r+b", buffering=0) as file:
            if file.seek(0, os.SEEK_END) < size:
                raise self._changed
            file.seek(size)
            for number, lines in self._db.execute("SELECT number, lines FROM waiting ORDER BY number"):
                if number != written:
                    break
                if not lines.startswith(present := file.read(len(lines))):
                    raise self._changed
                try:
                    rest = lines[len(present) :]
                    while rest:  # a full disk first shows as a short write
                        rest = rest[file.write(rest) :]
                except BaseException:
                    file.truncate(size)  # no half of a line stays
                    raise
                written, size, checksum = written + 1, size + len(lines), zlib.crc32(lines, checksum)
            if file.read(1):
                raise self._changed
            if written == state.written:
                return
            os.fsync(file.fileno())
        with self._db:
            self._db.execute("DELETE FROM waiting WHERE number < ?", [written])
            state.written, state.size, state.checksum = written, size, checksum
            self._save()

    def _save(self) -> None:
        self._db.execute("REPLACE INTO run VALUES (0, ?)", [self._state.model_dump_json()])


def journal_path(out: Path) -> Path:
    return out.with_name(out.name + ".journal")


def check_output(out: Path) -> None:
    if out.exists() and not (out.is_file() and journal_path(out).exists()):
        raise InputError(
            f"{out} already exists, and has no journal file to resume from. Name another output, or remove "
            "it."
        )


@contextmanager
def open_journal(
    out: Path, settings: dict[str, Any], keep: bool = True, overwrite: Overwrite = False
) -> Iterator[Journal]:
    """A job that finishes no piece leaves nothing. Without `keep`, the journal goes when the job succeeds."""
    check_output(out)
    with held(out):
        check_output(out)
        try:
            with closing(sqlite3.connect(journal_path(out))) as db:
                db.executescript(
                    "CREATE TABLE IF NOT EXISTS run (id INTEGER PRIMARY KEY, state TEXT);"
                    "CREATE TABLE IF NOT EXISTS waiting (number INTEGER PRIMARY KEY, lines BLOB);"
                )
                journal = Journal(db, out, settings, overwrite)
                try:
                    yield journal
                finally:
                    if out.exists() and not journal.finished:
                        discard(out)
        except sqlite3.Error as error:
            raise PRMError(f"Cannot use {journal_path(out)}: {error}.") from None
        if not keep:
            journal_path(out).unlink(missing_ok=True)


def discard(out: Path) -> None:
    out.unlink(missing_ok=True)
    journal_path(out).unlink(missing_ok=True)


@contextmanager
def kept_lines(
    settings: dict[str, Any] | None,
    pieces: Iterable[T],
    work: Callable[[T], Iterable[str]],
    done: Callable[[T], None],
) -> Iterator[Iterator[str]]:
    """The lines of every piece's work. Until the block succeeds, they are kept in a `scratch` folder."""
    with scratch(settings) as folder:
        with open_journal(out := folder / "lines", {}) as journal:
            if finished := journal.finished:
                log.warning("Resuming from where the same command stopped.")
            for number, piece in enumerate(pieces):
                if number >= finished:
                    journal.add({number: work(piece)}, {})
                done(piece)
        with out.open(encoding="utf-8", newline="\n") as lines:
            yield lines
