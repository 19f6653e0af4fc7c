"""Records that wait on the disk. A file of any size is checked to its end, and then read by problem."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from prm.errors import PRMError
from prm.records import Problem, Solution, Trace, prompt_text

Record = Trace | Solution | Problem


class Spool:
    """Records of one kind. Problems come back in a random but fixed order, each with its records together."""

    def __init__(self, db: sqlite3.Connection, records: Iterable[Record]) -> None:
        self._db, self._count = db, 0
        self.kind: type[Record] = Problem
        digest = hashlib.sha256()

        def rows() -> Iterator[tuple[bytes, str]]:
            for record in records:
                self.kind, self._count = type(record), self._count + 1
                digest.update((text := record.model_dump_json(exclude_defaults=True)).encode())
                yield hashlib.blake2b(prompt_text(record.prompt).encode(), digest_size=12).digest(), text

        db.execute("CREATE TABLE records (problem BLOB, record TEXT)")
        db.executemany("INSERT INTO records VALUES (?, ?)", rows())
        db.execute("CREATE INDEX by_problem ON records (problem)")
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        rows = self._db.execute("SELECT record FROM records ORDER BY problem, rowid")
        return (self.kind.model_validate_json(text) for (text,) in rows)


@contextmanager
def spooled(records: Iterable[Record]) -> Iterator[Spool]:
    try:
        with closing(sqlite3.connect("")) as db:  # a temporary file, which no crash can leave behind
            yield Spool(db, records)
    except sqlite3.OperationalError as error:
        raise PRMError(
            f"Cannot keep the rows in the temporary folder: {error}. Set TMPDIR to another."
        ) from None
