"""Small files in; files and folders out, whole or not at all."""

import codecs
import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from prm.errors import InputError, PRMError

_WRITE_FAILURE = re.compile(
    "os error|I/O error|failed writing|unexpected pos|iostream error|cannot be opened"
)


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


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    """Names a full disk, which torch, safetensors and tokenizers each report in a way of their own."""
    try:
        yield
    except PRMError:
        raise
    except Exception as error:
        if not (isinstance(error, OSError) or _WRITE_FAILURE.search(str(error))):
            raise
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise PRMError(f"Cannot write to {path}; is the disk full? ({cause}) {advice}".strip()) from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second command out of a folder, where its file system has locks."""
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another command is running in {folder}.") from None
        except OSError:
            pass  # some cluster file systems have none
        yield
    finally:
        os.close(lock)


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


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def write_records(path: Path, records: Iterable[BaseModel]) -> None:
    write_lines(path, (record.model_dump_json() for record in records))


def append_record(path: Path, record: BaseModel) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(f"{record.model_dump_json()}\n")
