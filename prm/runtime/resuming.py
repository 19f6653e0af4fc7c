"""The rules of resuming, for labelling, training, self-play, search, evaluation and staged runs.

A job holds its output alone. It records the settings and the contents that it works from, and the files that
it writes. A rerun must match the first, checks the second, and deletes nothing else.
"""

import fcntl
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from prm.addresses import without_secrets
from prm.errors import InputError, without_keys
from prm.io.files import cache_folder, file_digest, read_text, remove, require_new

# Each file's path inside the output, and its digest. A file of format version 1 has an empty one.
Files = dict[str, str]

SCRATCH_DAYS = 14


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Keeps a second command away from an output, where its file system has locks."""
    lock = path if (is_folder := path.is_dir()) else path.resolve().with_name(f".{path.resolve().name}.lock")
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another command is writing {path}. Wait for it to end, or use another `out=`."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        if not os.fstat(descriptor).st_nlink:  # its holder removed it just now
            stack.enter_context(held(path))
        elif not is_folder:
            stack.callback(lock.unlink, missing_ok=True)
        yield


@contextmanager
def new_outputs(*paths: Path | None, folder: bool = False) -> Iterator[None]:
    """Holds outputs that must not exist yet."""
    with ExitStack() as stack:
        for path in filter(None, paths):
            require_new(path, folder=folder)
            stack.enter_context(held(path))
            require_new(path, folder=folder)  # another command may have finished it meanwhile
        yield


@contextmanager
def scratch(settings: Mapping[str, Any] | None) -> Iterator[Path]:
    """A private folder for a job that has no output. After a failure it stays, and these settings find it.

    Give None if they do not tell the work's contents, as with a model on a server.
    """
    with ExitStack() as stack:
        folder = None
        if settings is not None:
            # Work goes on without, if the cache is read-only or the same job is running already.
            with suppress(OSError, InputError):
                kept = cache_folder() / "unfinished" / _digest([version("stepwise-prm"), settings])
                kept.mkdir(0o700, parents=True, exist_ok=True)
                stack.enter_context(held(kept))
                os.utime(folder := kept)
                _remove_stale(kept.parent)
        yield (folder := folder or Path(stack.enter_context(tempfile.TemporaryDirectory())))
        remove(folder)


def _digest(settings: object) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def _remove_stale(folder: Path) -> None:
    for path in folder.iterdir():
        if time.time() - path.stat().st_mtime > SCRATCH_DAYS * 86_400:
            with held(path):
                remove(path)


def read_record(path: Path, newest: int) -> dict[str, Any]:
    return parse_record(read_text(path), path, newest)


def parse_record(text: str, path: Path, newest: int) -> dict[str, Any]:
    try:
        record = json.loads(text, object_hook=lambda part: {k: _keyless(k, v) for k, v in part.items()})
        newer = record["format_version"] > newest
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged, or was not written by stepwise-prm. Use another `out=`."
        ) from None
    if newer:
        raise InputError(f"{path} was written by a newer release: upgrade stepwise-prm.")
    return dict(record)


def _keyless(name: str, value: Any) -> Any:
    """Format version 1 stored keys, in URLs and in a server's `extra` fields."""
    if name == "extra":
        return without_secrets(value)
    return without_keys(value) if isinstance(value, str) and value.startswith("http") else value


def require_same(old: Mapping[str, Any], new: Mapping[str, Any], what: str, remedy: str = "") -> None:
    """`what` begins the message, as in "DIR holds another training"."""
    if changed := differences(old, new):
        raise InputError(f"{what}: {'; '.join(changed)}. Use another `out=`{remedy}.")


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """Each stored setting that is now another, in words."""
    if isinstance(old, dict) and isinstance(new, dict) and not key.endswith(".extra"):
        # A key that only one side has comes from another release, not from the user.
        return [line for k in old if k in new for line in differences(old[k], new[k], f"{key}.{k}")]
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new)
        and isinstance(old and old[0], dict)
    ):
        return differences(dict(enumerate(old)), dict(enumerate(new)), key)
    if old == new or str(new).rpartition("@")[0] == old:  # format version 1 has no Hub revisions
        return []
    return [f"{key[1:]} was {old!r} and is now {new!r}"]


def list_files(source: Path, name: str = "") -> Files:
    """Those of a folder, or a single one, as they will be called once `source` is `name` in the output."""
    paths = [path for path in source.rglob("*") if path.is_file()] if source.is_dir() else [source]
    return {Path(name, path.relative_to(source)).as_posix(): file_digest(path) for path in sorted(paths)}


def damage(root: Path, files: Files) -> str | None:
    """The first of the files that is not as it was written, in words."""
    for name, digest in files.items():
        if not (path := root / name).is_file():
            return f"{path} has been removed"
        if file_digest(path) != digest if digest else _cut_short(path):
            return f"{path} is damaged, or has been changed since it was written"
    return None


def require_intact(root: Path, files: Files, remedy: str = "") -> None:
    if found := damage(root, files):
        raise InputError(f"{found}. Restore it, or use another `out=`{remedy}.")


def _cut_short(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return not path.stat().st_size
    from safetensors import SafetensorError, safe_open

    with suppress(SafetensorError), safe_open(path, "numpy"):
        return False
    return True


def remove_files(root: Path, names: Iterable[str]) -> None:
    """And the folders that this leaves empty."""
    for name in names:
        (root / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (root / parent).rmdir()


def require_outside(out: Path, *inputs: object) -> None:
    """Overwriting the output would remove them."""
    for name in inputs:
        if (
            isinstance(name, str | os.PathLike)
            and os.path.exists(name)
            and Path(name).resolve().is_relative_to(out.resolve())
        ):
            raise InputError(
                f"The input {os.fspath(name)} is in the output folder, where it could be overwritten. Use "
                "another `out=`."
            )
