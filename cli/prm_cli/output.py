"""Results on standard output."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from prm.errors import PRMError
from prm.io.files import writing
from prm.records import json_line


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


def print_rows(rows: Iterable[dict[str, Any]]) -> None:
    print_lines(map(json_line, rows))


def as_flags(message: str) -> str:
    """The library names its keywords, as in `out=`; on the command line they are flags."""
    message = re.sub(r"`columns=\{'(\w+)': '?(\w+)'?\}`", r"--column \1=\2", message)
    return re.sub(
        r"`(\w+)=(?:True|([^`]*))`", lambda m: f"--{m[1].replace('_', '-')} {m[2] or ''}".rstrip(), message
    )
