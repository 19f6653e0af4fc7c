"""One JSON line for each request, refusal and swap. No line holds a key, or text that a caller sent."""

import json
import sys
from collections import Counter, deque
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

MOST_WAITING = 100_000

# The fields that the routes add to the line of the request in hand.
details: ContextVar[dict[str, Any]] = ContextVar("details")
# Its tokens so far, by kind: `scored` by the PRM, and the policy's `prompt` and `completion`.
tokens_used: ContextVar[Counter[str]] = ContextVar("tokens_used")


class RequestLog:
    """Lines go to stderr; or, if they are `collected`, wait for the command that started the service."""

    def __init__(self, collected: bool) -> None:
        self._waiting: deque[str] | None = deque(maxlen=MOST_WAITING) if collected else None

    def write(self, event: str, **fields: Any) -> None:
        line = json.dumps(
            {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event} | fields
        )
        if self._waiting is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._waiting.append(line)

    def take(self) -> list[str]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))] if self._waiting else []
