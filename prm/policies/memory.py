"""What models have already said, kept on disk so that nothing is paid for twice."""

import hashlib
import json
import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prm.data.records import Prompt, as_messages
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.named import is_url, open_policy, policy_identity

log = logging.getLogger(__name__)

# One reply for each request. The function is told of each further count of them.
Ask = Callable[[Sequence[Request], Callable[[int], None]], list[Completion]]


def memory_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def prompt_key(prompt: Prompt) -> list[tuple[str, str]]:
    return [(message.role, message.content) for message in as_messages(prompt)]


class Memory:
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
        self._db.close()

    def _do_without(self, error: Exception) -> None:
        log.warning("Cannot use %s, so nothing is kept for another run: %s.", self._path, error)
        self._db = _connect("")


def _connect(name: str) -> sqlite3.Connection:
    db = sqlite3.connect(name, timeout=60, check_same_thread=False)
    db.execute("CREATE TABLE IF NOT EXISTS memory (key TEXT PRIMARY KEY, value TEXT)")
    return db


@contextmanager
def asking(name: str, config: SamplingConfig, out: Path | None) -> Iterator[Ask]:
    """Asks a model for replies that are bound for `out`. Until that exists, they are kept beside it."""
    journal = out and _journal(out)
    decides = config.model_dump(include={"temperature": True, "max_new_tokens": True, "server": {"extra"}})
    identity = policy_identity(name, config, chat=True), decides
    chunk = 2 * config.server.concurrency if is_url(name) else config.batch_size
    with open_policy(name, config, chat=True) as policy, closing(Memory(journal)) as memory:

        def ask(requests: Sequence[Request], done: Callable[[int], None]) -> list[Completion]:
            keys = [memory_key(identity, prompt_key(r.prompt), r.seed, r.greedy) for r in requests]
            found = {key: value for key in keys if (value := memory.get(key))}
            missing = [pair for pair in zip(keys, requests, strict=True) if pair[0] not in found]
            done(len(keys) - len(missing))
            for start in range(0, len(missing), chunk):
                part, asked = zip(*missing[start : start + chunk], strict=True)
                replies = [asdict(one.text_only()) for (one,) in policy.generate(asked, done)]
                memory.put(new := dict(zip(part, replies, strict=True)))
                found |= new
            return [Completion(**found[key]) for key in keys]

        yield ask
    if out and out.exists():
        forget_replies(out)


def forget_replies(out: Path) -> None:
    _journal(out).unlink(missing_ok=True)


def _journal(out: Path) -> Path:
    return out.with_name(f"{out.name}.replies")
