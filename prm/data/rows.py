"""Rows out of a file or a Hub data set, one at a time. A file's kind is told from its content."""

import codecs
import gzip
import io
import re
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, cast

from prm.data.text_rows import Rows, csv_rows, json_rows, json_values
from prm.errors import InputError

# owner/name, then an optional :config and :split
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".gz", ".txt")


def read_rows(source: str | Path, columns: Collection[str]) -> Rows:
    """Each row with its place. A table's header is the first line that names one of `columns`."""
    path = Path(source)
    hub = _HUB_NAME.fullmatch(str(source))
    if hub and not path.exists() and not path.parent.is_dir() and path.suffix not in _FILE_SUFFIXES:
        yield from _numbered(_hub_rows(hub[1], hub[2] or None, hub[3] or "train"))
        return
    try:
        yield from _file_rows(path, columns)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except ValueError as error:
        raise InputError(f"{path}, {error}") from None


def _file_rows(path: Path, columns: Collection[str]) -> Rows:
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = cast(io.BufferedReader, stack.enter_context(gzip.open(file)))
        head = file.peek(4)
        if head.startswith(b"PAR1"):
            if isinstance(file, gzip.GzipFile) or not file.seekable():  # its index is at the end
                shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))
                file = cast(io.BufferedReader, copy)
            yield from _numbered(_parquet_rows(path, file))
            return
        if head.startswith(b"PK\x03\x04"):
            raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
        wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Bytes that are not UTF-8 become surrogates, so that they fail their own row and not the file.
        text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "surrogateescape")
        number = 1
        while (start := text.readline(2**16)).isspace():  # bounded, since an array may be a single line
            number += start.endswith("\n")
        if "\0" in start:
            raise ValueError(f"line {number}: not UTF-8 text. Save the file as UTF-8.")
        if re.match(r"\s*\[\s*(?:[\[\]{\"\d]|$)", start):
            yield from json_values(start, text, number)
        elif start:
            line = start if start.endswith("\n") else start + text.readline()
            is_json = line.lstrip().startswith("{")
            yield from (
                json_rows(line, text, number) if is_json else csv_rows(chain([line], text), number, columns)
            )


def _parquet_rows(path: Path, file: io.BufferedReader) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        for batch in ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(256):
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is a damaged parquet file: {error}") from None


def _hub_rows(name: str, config: str | None, split: str) -> Iterator[Any]:
    import datasets

    try:
        yield from datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the library has no common base for its failures
        raise InputError(f"{name} is not a local file, and loading it from the Hub failed: {error}") from None


def _numbered(rows: Iterator[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
