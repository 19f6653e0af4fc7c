"""Rows out of files or a Hub data set, one at a time. A file's kind is told from its content."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, cast

from prm.errors import InputError
from prm.io.shards import COMPRESSED, KINDS, shards
from prm.io.text_rows import Rows, csv_rows, json_rows, json_values
from prm.records import Record
from prm.results import Output

# owner/name, then an optional :config and :split
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
_FILE_SUFFIXES = (*KINDS, *COMPRESSED, ".txt")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ARROW_STREAM, _ARROW_FILE = b"\xff\xff\xff\xff", b"ARROW1"


# A file, a folder or a Hub name; or rows in memory, such as a list of dicts or a `datasets.Dataset`.
Data = str | os.PathLike[str] | Iterable[Any]


def read_rows(source: Data, columns: Collection[str]) -> Rows:
    """Each row with its place. A table's header is the first line that names one of `columns`."""
    if not isinstance(source, str | os.PathLike):
        yield from _numbered(_given_rows(source))
        return
    source = os.fspath(source)
    path = Path(source)
    if hub := hub_name(source):
        yield from _numbered(_hub_rows(hub[1], hub[2] or None, hub[3] or "train"))
        return
    for shard in shards(source):
        try:
            for place, row in _file_rows(shard, columns):
                yield place if shard == path else f"{shard.name}, {place}", row
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"Cannot read {shard}: {getattr(error, 'strerror', None) or error}.") from None
        except ValueError as error:
            raise InputError(f"{shard}, {error}") from None


def hub_name(source: str) -> re.Match[str] | None:
    """Its name, config and split, unless it means a local file."""
    path = Path(source)
    local = path.exists() or path.parent.is_dir() or path.suffix in _FILE_SUFFIXES
    return None if local else _HUB_NAME.fullmatch(source)


def _given_rows(source: Any) -> Iterator[Any]:
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        parts = f" This one has the keys {list(source)[:8]}." if isinstance(source, Mapping) else ""
        raise InputError(f"Data must be a path, a list of dicts or one split of a data set.{parts}")
    if hasattr(source, "iterrows"):  # pandas
        source = cast(Any, source).to_dict("records")
    for row in source.traces if isinstance(source, Output) else source:
        row = row.row() if isinstance(row, Record) else row
        yield {str(name): _plain(value) for name, value in row.items()} if isinstance(row, Mapping) else row


def _plain(value: Any) -> Any:
    """As JSON would give it: NumPy's and torch's values as Python's, and pandas' NaN as null."""
    if isinstance(value, dict):  # pandas reads parquet's inner lists, such as tool calls, as arrays too
        return {key: _plain(inner) for key, inner in value.items()}
    if getattr(value, "dtype", None) == "object" and getattr(value, "ndim", 0):
        return list(map(_plain, value))
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _file_rows(path: Path, columns: Collection[str]) -> Rows:
    with ExitStack() as stack:
        file = raw = stack.enter_context(path.open("rb"))
        for magic, decompress in _DECOMPRESSORS.items():
            if file is raw and file.peek(8).startswith(magic):
                file = stack.enter_context(decompress(raw))
        head = file.peek(8)
        if head.startswith((b"PAR1", _ARROW_STREAM, _ARROW_FILE)):
            if file is not raw or not file.seekable():  # its index is at the end
                shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))
                copy.seek(0)
                file = cast(io.BufferedReader, copy)
            yield from _numbered(_table_rows(path, file, head))
            return
        if head.startswith(b"\x28\xb5\x2f\xfd"):
            raise InputError(f"{path} is compressed with zstd. Unpack it, or use gzip, bzip2 or xz.")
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


def _table_rows(path: Path, file: io.BufferedReader, head: bytes) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        if head.startswith(_ARROW_STREAM):
            batches = pyarrow.ipc.open_stream(file)
        elif head.startswith(_ARROW_FILE):
            table = pyarrow.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(256)
        for batch in batches:
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(
            f"{path} is a damaged {'parquet' if head[:1] == b'P' else 'Arrow'} file: {error}"
        ) from None


def _hub_rows(name: str, config: str | None, split: str) -> Iterator[Any]:
    import datasets

    try:
        yield from datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the library has no common base for its failures
        raise InputError(f"{name} is not a local file, and loading it from the Hub failed: {error}") from None


def _numbered(rows: Iterator[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
