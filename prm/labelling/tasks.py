"""The input of a labelling run: checked to its end before any work, and held on disk."""

import hashlib
import sqlite3
from collections.abc import Iterable

from prm.labelling.labeller import NumberedProblem
from prm.records import Problem, Solution
from prm.tasks.verifier import VerifierConfig


class Tasks:
    """A problem is a task. Solutions are gathered by their problem, wherever they stand in the file."""

    def __init__(self, records: Iterable[Problem | Solution], verifier: VerifierConfig) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which no crash can leave behind
        self._db.executescript(
            "CREATE TABLE problems (number INTEGER PRIMARY KEY, key BLOB UNIQUE, problem TEXT);"
            "CREATE TABLE solutions (number INTEGER, item TEXT);"
            "CREATE INDEX by_problem ON solutions (number);"
        )
        self._count = 0
        digest = hashlib.sha256()
        for record in records:
            verifier.check(record.problem if isinstance(record, Solution) else record)
            problem = _json(Problem(**record.model_dump(include={"prompt", "answer", "harmful"})))
            item = _json(record, "answer", "harmful", "correct") if isinstance(record, Solution) else None
            digest.update(f"{problem}{item}".encode())
            key = hashlib.sha256(problem.encode()).digest() if item else None
            known = key and self._db.execute("SELECT number FROM problems WHERE key = ?", [key]).fetchone()
            if not known:
                self._db.execute("INSERT INTO problems VALUES (?, ?, ?)", [self._count, key, problem])
                self._count += 1
            if item:
                self._db.execute(
                    "INSERT INTO solutions VALUES (?, ?)", [known[0] if known else self._count - 1, item]
                )
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> NumberedProblem:
        (problem,) = self._db.execute("SELECT problem FROM problems WHERE number = ?", [number]).fetchone()
        rows = self._db.execute("SELECT item FROM solutions WHERE number = ? ORDER BY rowid", [number])
        solutions = [Solution.model_validate_json(item) for (item,) in rows]
        return NumberedProblem(
            number=number, problem=Problem.model_validate_json(problem), solutions=solutions or None
        )

    def close(self) -> None:
        self._db.close()


def _json(record: Problem | Solution, *without: str) -> str:
    """An optional field that a later release adds must not change the digest."""
    return record.model_dump_json(exclude=set(without), exclude_none=True)
