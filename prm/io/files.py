"""Small files in; files and folders out, whole or not at all."""

import codecs
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prm.errors import InputError, PRMError
from prm.records import Record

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
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write a file or folder under; it becomes `path` only if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_name(path)
    try:
        with writing(path):
            yield draft
    except BaseException:
        remove(draft)
        raise
    try:
        if os.path.ismount(path) and not any(path.iterdir()):  # such as a container's volume
            shutil.copytree(draft, path, dirs_exist_ok=True)
            remove(draft)
        else:
            draft.replace(path)
    except OSError as error:
        raise PRMError(f"Cannot write {path}: {error.strerror}. The result is kept at {draft}.") from None


@contextmanager
def writing(path: Path | str, advice: str = "") -> Iterator[None]:
    """Names a full disk, which torch, safetensors and tokenizers each report in a way of their own."""
    try:
        yield
    except (PRMError, BrokenPipeError):
        raise
    except Exception as error:
        if not (isinstance(error, OSError) or _WRITE_FAILURE.search(str(error))):
            raise
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise PRMError(f"Cannot write to {path}; is the disk full? ({cause}) {advice}".strip()) from None


def file_digest(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepwise-prm")


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. These get the mode of any new file."""
    (probe := _draft_name(folder / "mode")).touch()
    mode = probe.stat().st_mode
    probe.unlink()
    for path in folder.rglob("*.safetensors"):
        with suppress(PermissionError):  # some file systems have no modes
            path.chmod(mode)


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


def write_lines(path: Path, lines: Iterable[str]) -> int:
    """Returns their number."""
    with atomic(path) as draft, draft.open("w", encoding="utf-8") as file:
        return sum(bool(file.write(f"{line}\n")) for line in lines)


def write_records(path: Path, records: Iterable[Record]) -> None:
    write_lines(path, (record.line() for record in records))
