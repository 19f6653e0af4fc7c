"""Results on standard output."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from prm.errors import PRMError
from prm.io.files import writing


class NotWritten(PRMError):
    """The work is done, but a file of it could not be written. Its summary is still printed."""

    def __init__(self, message: str, summary: dict[str, Any]) -> None:
        super().__init__(message)
        self.summary = summary


@contextmanager
def keeping(summary: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (PRMError, OSError) as error:
        raise NotWritten(str(error), summary) from None


@contextmanager
def printing() -> Iterator[None]:
    """Names a failure to write to standard output."""
    try:
        with writing("standard output"):
            yield
    except PRMError:
        drop_output()
        raise


def drop_output() -> None:
    """After a failure, or the last flush would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_lines(lines: Iterable[str]) -> None:
    """In UTF-8, whatever the locale."""
    sys.stdout.flush()
    for line in lines:
        with printing():
            sys.stdout.buffer.write(f"{line}\n".encode())
            sys.stdout.buffer.flush()
