"""A training's output folder. Until the end, all but its record and its metrics lies under `state/`."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from prm.data.files import locked, read_text, remove, require_new, write_json
from prm.errors import InputError
from prm.model.folders import SPEC_FILE, STATE_FOLDER, TRAINING_FILE
from prm.settings import differences
from prm_train.metrics import METRICS_FILE

TRAINING_FORMAT_VERSION = 2

# What a run resumes from, and the model that it would keep.
Kind = Literal["update", "best"]
_NOTE = "note.json"


@dataclass(frozen=True)
class Saved:
    path: Path
    update: int

    @property
    def note(self) -> dict[str, Any]:
        return dict(json.loads(read_text(self.path / _NOTE)))


@dataclass(frozen=True)
class TrainingFolder:
    path: Path

    @property
    def state(self) -> Path:
        return self.path / STATE_FOLDER

    @property
    def data(self) -> Path:
        return self.state / "data"

    @property
    def draft(self) -> Path:
        return self.state / "draft"

    @property
    def record(self) -> dict[str, Any]:
        """Its `settings` and `id`, and once training has ended its `summary`."""
        if not (path := self.path / TRAINING_FILE).exists():
            return {}
        try:
            record = json.loads(read_text(path))
            if record["format_version"] > TRAINING_FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer release: upgrade stepwise-prm.")
            if record["format_version"] == 1 and record.get("settings", {}).get("kind") == "selfplay":
                # Their defaults have changed. A run is not refused, or replaced, for that.
                for key in ("on_cut_off", "train"):
                    record["settings"].pop(key, None)
            return dict(record)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is not the record of a training. Use another --out.") from None

    @contextmanager
    def open(self) -> Iterator[None]:
        """Hold the folder. If nothing gets trained, it is left as it was found."""
        existed = self.path.exists()
        drafts = list(self.path.glob(f".{TRAINING_FILE}.*.partial"))  # of a record, left by a kill
        if not (self.record or (drafts and len(drafts) == len(os.listdir(self.path)))):
            require_new(self.path, folder=True)
            self.path.mkdir(exist_ok=True)
        with locked(self.path):
            try:
                if not self.record:
                    self._write({})
                for leftover in (self.data, self.draft, *drafts):
                    remove(leftover)
                self.data.mkdir(parents=True)
                yield
            finally:
                with suppress(OSError):
                    self._tidy(existed)

    def require_same(self, settings: dict[str, Any]) -> None:
        if changed := self._changes(settings):
            raise InputError(
                f"{self.path} holds another training: {'; '.join(changed)}. "
                "Use another --out, or --overwrite to replace it."
            )

    def amend(self, changes: dict[str, Any]) -> None:
        """Take other values for these settings, if the run has them and is unfinished."""
        record = self.record
        if "summary" not in record and changes.keys() <= record.get("settings", {}).keys():
            self._write(record | {"settings": record["settings"] | changes})

    def begin(self, settings: dict[str, Any], again: bool) -> None:
        """Go on with the run that has these settings, or clear the folder. `again` redoes a finished one."""
        redo = again and "summary" in self.record and not self.latest("best")
        if self._trained and not (redo or self._changes(settings)):
            return
        # The old run stays until the new one has saved something, and comes back if that never starts.
        old = self._replaced
        if self._trained and not old.exists():
            write_json(old / TRAINING_FILE, self.record)
            keep = True
        else:
            keep = "settings" not in self.record and old.exists()  # a kill came while it was moved
        self._write({})
        for path in _commit_last({*self.path.iterdir(), *self.state.iterdir()})[::-1]:
            if path not in (self.state, self.data, old, self.path / TRAINING_FILE):
                _move(path, old / path.relative_to(self.path)) if keep else remove(path)
        self._write({"id": secrets.token_hex(4), "settings": settings})

    def latest(self, kind: Kind) -> Saved | None:
        saved = [Saved(path, int(path.name.partition("-")[2])) for path in self.state.glob(f"{kind}-*")]
        return max(saved, key=lambda one: one.update, default=None)

    def commit(self, kind: Kind, update: int, note: dict[str, Any]) -> None:
        """The draft takes the place of the last of its kind, which goes only once this one is on the disk."""
        write_json(self.draft / _NOTE, note)
        _sync(*self.draft.rglob("*"), self.draft, self.path / METRICS_FILE, self.path / TRAINING_FILE)
        earlier = [*self.state.glob(f"{kind}-*"), *self.state.glob(self._replaced.name)]
        self.draft.rename(self.state / f"{kind}-{update}")
        _sync(self.state)
        for path in earlier:
            remove(path.rename(self.draft))

    def finish(self, summary: dict[str, Any]) -> None:
        """Move the kept model into place. Called again after an interruption, it goes on."""
        if "summary" not in self.record:
            self._write(self.record | {"summary": summary})
        if best := self.latest("best"):
            for path in _commit_last(best.path.iterdir()):
                if path.name != _NOTE:
                    path.replace(self.path / path.name)
        _sync(self.path / TRAINING_FILE, self.path)
        remove(self.state)

    @property
    def _trained(self) -> bool:
        record, metrics = self.record, self.path / METRICS_FILE
        logged = metrics.exists() and metrics.stat().st_size > 0
        saved = "summary" in record or self.latest("update") or self.latest("best")
        return "settings" in record and bool(saved or logged)

    @property
    def _replaced(self) -> Path:
        return self.state / "replaced"

    def _changes(self, settings: dict[str, Any]) -> list[str]:
        return differences(self.record.get("settings", {}), settings) if self._trained else []

    def _write(self, record: dict[str, Any]) -> None:
        write_json(self.path / TRAINING_FILE, record | {"format_version": TRAINING_FORMAT_VERSION})

    def _tidy(self, existed: bool) -> None:
        for path in (self.data, self.draft):
            remove(path)
        if not self._trained:
            remove(self.path / METRICS_FILE)
            if (old := self._replaced).exists():
                for path in _commit_last(
                    {*old.iterdir(), *old.glob(f"{STATE_FOLDER}/*")} - {old / STATE_FOLDER}
                ):
                    path.replace(self.path / path.relative_to(old))
                remove(old)
            else:
                remove(self.path / TRAINING_FILE)
        for path in [self.state] if existed else [self.state, self.path]:
            with suppress(OSError):
                path.rmdir()  # if it is empty


def _commit_last(paths: Iterable[Path]) -> list[Path]:
    """Until the last of them is in a folder, nothing takes it for a checkpoint."""
    last = ["config.json", SPEC_FILE, TRAINING_FILE]
    return sorted(paths, key=lambda path: last.index(path.name) if path.name in last else -1)


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    path.rename(target)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
