"""Records that wait on the disk. A file of any size is checked to its end, and then read by problem."""

import hashlib
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Generic, TypeVar

from prm.errors import PRMError
from prm.records import Record

R = TypeVar("R", bound=Record)


class Spool(Generic[R]):
    """Groups of records with the same `key`. They are numbered as they first appear."""

    def __init__(self, db: sqlite3.Connection, records: Iterable[R], key: Callable[[R], str]) -> None:
        digest = hashlib.sha256()

        def row(record: R) -> tuple[bytes, bytes]:
            digest.update(record.line().encode())
            return hashlib.blake2b(key(record).encode(), digest_size=12).digest(), pickle.dumps(record)

        db.execute("CREATE TABLE records (key BLOB, record BLOB)")
        self.count = db.executemany("INSERT INTO records VALUES (?, ?)", map(row, records)).rowcount
        db.execute("CREATE INDEX by_key ON records (key)")
        db.execute("CREATE TABLE groups AS SELECT key FROM records GROUP BY key ORDER BY min(rowid)")
        self._db, self.digest = db, digest.hexdigest()[:16]

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM groups").fetchone()[0])

    def __getitem__(self, number: int) -> list[R]:
        return list(
            self._select("JOIN groups USING (key) WHERE groups.rowid = ? ORDER BY records.rowid", number + 1)
        )

    def __iter__(self) -> Iterator[R]:
        """In a random but fixed order, with each group's records together."""
        return self._select("ORDER BY key, rowid")

    def _select(self, clause: str, *values: int) -> Iterator[R]:
        return (
            pickle.loads(one) for (one,) in self._db.execute(f"SELECT record FROM records {clause}", values)
        )


@contextmanager
def spooled(records: Iterable[R], key: Callable[[R], str]) -> Iterator[Spool[R]]:
    try:
        with closing(sqlite3.connect("")) as db:  # a temporary file, which no crash can leave behind
            yield Spool(db, records, key)
    except sqlite3.OperationalError as error:
        raise PRMError(
            f"Cannot keep the rows in the temporary folder: {error}. Set TMPDIR to a folder with free space."
        ) from None
