"""Rows in from files and the Hub; files and folders out, whole or not at all."""

import codecs
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from prm.errors import InputError, PRMError

Row = dict[str, Any]

# owner/name, then an optional :config and :split
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".parquet", ".gz", ".txt")


def read_rows(source: str | Path) -> Iterator[tuple[str, Row]]:
    """Each row of a JSON Lines file, a JSON array or a Hub data set, with its place for error messages."""
    path = Path(source)
    hub = _HUB_NAME.fullmatch(str(source))
    if hub and not path.exists() and not path.parent.is_dir() and path.suffix not in _FILE_SUFFIXES:
        rows = _hub_rows(hub[1], hub[2] or None, hub[3] or "train")
    else:
        rows = _file_rows(path)
    empty = True
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{source}, {place}: expected a JSON object, found {type(row).__name__}.")
        empty = False
        yield f"{source}, {place}", row
    if empty:
        raise InputError(f"{source} holds no rows.")


def read_text(path: Path) -> str:
    """A text file in UTF-8 or, with its byte-order mark, UTF-16."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def _file_rows(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    decoder, blank = json.JSONDecoder(), re.compile(r"\S")
    position, line = 0, 1
    # Values are read one after another, so an array or an object may span lines.
    while found := blank.search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {line}: not valid JSON ({error}).") from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}, line {line}: too deeply nested, or a number is too long.") from None
        if isinstance(value, list):
            yield from ((f"row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", found.start(), position)


def _hub_rows(name: str, config: str | None, split: str) -> Iterator[tuple[str, Any]]:
    import datasets

    try:
        rows = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the library has no common base for its failures
        raise InputError(f"{name} is not a local file, and loading it from the Hub failed: {error}") from None
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


@contextmanager
def atomic(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a name to write a file or folder under; it becomes `path` only if the block succeeds.

    A folder that holds something is replaced only with `overwrite`.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, old = _draft_name(path), _draft_name(path)
    try:
        yield draft
    except BaseException:
        remove(draft)
        raise
    try:
        if overwrite and path.is_dir():
            path.rename(old)
        if os.path.ismount(path) and not any(path.iterdir()):  # such as a container's volume
            shutil.copytree(draft, path, dirs_exist_ok=True)
            remove(draft)
        else:
            draft.replace(path)
    except OSError as error:
        raise PRMError(f"Cannot write {path}: {error.strerror}. The result is kept at {draft}.") from None
    remove(old)


def _draft_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_new(path: Path, *, folder: bool) -> None:
    """Refuse, before any work, an output that holds something or cannot be written."""
    if path.exists() and not (folder and path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists. Name another output, or remove it.")
    try:
        probe = _draft_name(path.resolve())
        probe.mkdir(parents=True)
        probe.rmdir()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write {path}: {error}") from None


def write_json(path: Path, value: object) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_records(path: Path, records: Iterable[BaseModel]) -> None:
    with atomic(path) as draft, draft.open("w", encoding="utf-8") as file:
        for record in records:
            file.write(record.model_dump_json() + "\n")
