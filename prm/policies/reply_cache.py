"""What models have already said, kept on disk so that nothing is paid for twice."""

import hashlib
import json
import logging
import sqlite3
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prm.text.messages import Prompt, as_messages

log = logging.getLogger(__name__)


def cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def prompt_key(prompt: Prompt) -> list[tuple[str, str]]:
    return [(message.role, message.text) for message in as_messages(prompt)]


class ReplyCache:
    """JSON values by key, for many threads and processes. Without a usable file, it lasts until `close`."""

    def __init__(self, path: Path | None) -> None:
        self._lock, self._path = threading.Lock(), path
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._db = _connect(str(path or ""))
        except (OSError, sqlite3.Error) as error:
            self._do_without(error)

    def get(self, key: str) -> Any:
        with self._lock:
            try:
                row = self._db.execute("SELECT value FROM memory WHERE key = ?", [key]).fetchone()
            except sqlite3.Error as error:
                self._do_without(error)
                return None
        return json.loads(row[0]) if row else None

    def put(self, values: Mapping[str, object]) -> None:
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._lock:
            try:
                with self._db:
                    self._db.executemany("REPLACE INTO memory VALUES (?, ?)", rows)
            except sqlite3.Error as error:
                self._do_without(error)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _do_without(self, error: Exception) -> None:
        log.warning(
            "Cannot use the cache %s, so replies are not kept for another run: %s.", self._path, error
        )
        self._db = _connect("")


def _connect(name: str) -> sqlite3.Connection:
    db = sqlite3.connect(name, timeout=60, check_same_thread=False)
    db.execute("CREATE TABLE IF NOT EXISTS memory (key TEXT PRIMARY KEY, value TEXT)")
    return db
