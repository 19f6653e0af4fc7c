"""Telling a forward pass that is stuck from one that is only long."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Heartbeat:
    """A scorer calls `beat` as it goes, such as after each layer. One thread runs the work."""

    def __init__(self) -> None:
        self._last, self._working = 0.0, False

    def run(self, work: Callable[..., T], *arguments: object) -> T:
        self._last, self._working = time.monotonic(), True
        try:
            return work(*arguments)
        finally:
            self._working = False

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last if self._working else 0.0

    def beat(self) -> None:
        self._last = time.monotonic()
