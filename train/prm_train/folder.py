"""A training's output folder. Until the end, all but its record and its metrics lies under `state/`."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from prm.data.files import locked, read_text, remove, require_new, write_json
from prm.errors import InputError
from prm.model.folders import SPEC_FILE, STATE_FOLDER, TRAINING_FILE
from prm.settings import differences
from prm_train.metrics import METRICS_FILE

TRAINING_FORMAT_VERSION = 1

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

    def begin(self, settings: dict[str, Any], again: bool) -> None:
        """Go on with the run that has these settings, or clear the folder. `again` redoes a finished one."""
        redo = again and "summary" in self.record and not self.latest("best")
        if self._trained and not (redo or self._changes(settings)):
            return
        # In this order, what an interruption leaves is neither a checkpoint nor a run to resume.
        for path in [self.path / SPEC_FILE, self.path / "config.json", self.path / METRICS_FILE]:
            remove(path)
        self._write({})
        for path in {*self.path.iterdir(), *self.state.iterdir()} - {self.state, self.data}:
            if path.name != TRAINING_FILE:
                remove(path)
        self._write({"id": secrets.token_hex(4), "settings": settings})

    def latest(self, kind: Kind) -> Saved | None:
        saved = [Saved(path, int(path.name.partition("-")[2])) for path in self.state.glob(f"{kind}-*")]
        return max(saved, key=lambda one: one.update, default=None)

    def commit(self, kind: Kind, update: int, note: dict[str, Any]) -> None:
        """The draft takes the place of the last of its kind, which goes only once this one is on the disk."""
        write_json(self.draft / _NOTE, note)
        for path in [*self.draft.rglob("*"), self.draft, self.path / METRICS_FILE]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        earlier = list(self.state.glob(f"{kind}-*"))
        self.draft.rename(self.state / f"{kind}-{update}")
        for path in earlier:
            remove(path.rename(self.draft))

    def finish(self, summary: dict[str, Any]) -> None:
        """Move the kept model into place. Called again after an interruption, it goes on."""
        if "summary" not in self.record:
            self._write(self.record | {"summary": summary})
        if best := self.latest("best"):
            # Until the last of these is there, nothing loads the folder.
            for path in sorted(
                best.path.iterdir(), key=lambda p: (p.name == "config.json", p.name == SPEC_FILE)
            ):
                if path.name != _NOTE:
                    path.replace(self.path / path.name)
        remove(self.state)

    @property
    def _trained(self) -> bool:
        metrics = self.path / METRICS_FILE
        return "summary" in self.record or (metrics.exists() and metrics.stat().st_size > 0)

    def _changes(self, settings: dict[str, Any]) -> list[str]:
        return differences(self.record.get("settings", {}), settings) if self._trained else []

    def _write(self, record: dict[str, Any]) -> None:
        write_json(self.path / TRAINING_FILE, record | {"format_version": TRAINING_FORMAT_VERSION})

    def _tidy(self, existed: bool) -> None:
        for path in (self.data, self.draft):
            remove(path)
        if not (self._trained or self.latest("update")):
            for path in (self.state, self.path / METRICS_FILE, self.path / TRAINING_FILE):
                remove(path)
        for path in [self.state] if existed else [self.state, self.path]:
            with suppress(OSError):
                path.rmdir()  # if it is empty
