"""A training's output folder. Until the end, all but its record and its metrics lies under `state/`."""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from prm.errors import InputError, PRMError
from prm.io.files import read_text, remove, require_new, write_json
from prm.model.folders import HEAD_FILE, SPEC_FILE, STATE_FOLDER, TRAINING_FILE
from prm.runtime import resuming
from prm_train.engine.job import Job
from prm_train.engine.metrics import METRICS_FILE

TRAINING_FORMAT_VERSION = 2
SELFPLAY_REPORT = "report.html"

# What a run resumes from, and the model that it would keep.
Kind = Literal["update", "best"]
_NOTE = "note.json"
_OWN_STATE = re.compile(r"data|draft|replaced|adapters|(?:update|best|prm)-\d+|\..*\.partial")
_OVERWRITE = ", or `overwrite=True` to replace it"


@dataclass(frozen=True)
class Saved:
    path: Path
    update: int

    @property
    def note(self) -> dict[str, Any]:
        try:
            return dict(json.loads(read_text(self.path / _NOTE)))
        except (ValueError, TypeError, InputError):
            raise PRMError(
                f"{self.path / _NOTE} is missing or damaged. Restore it, or remove {self.path.parent} to "
                "train from the start."
            ) from None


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
        """Its `settings`, its `id` and the `files` that it wrote; and at the end its `summary`."""
        if not (path := self.path / TRAINING_FILE).exists():
            return {}
        record = resuming.read_record(path, TRAINING_FORMAT_VERSION)
        return record if "files" in record else _migrated(record, self.path)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Hold the folder. If nothing gets trained, it is left as it was found."""
        existed = self.path.exists()
        drafts = list(self.path.glob(f".{TRAINING_FILE}.*.partial"))  # of a record, left by a kill
        if not (self.record or (drafts and len(drafts) == len(os.listdir(self.path)))):
            require_new(self.path, folder=True)
            self.path.mkdir(exist_ok=True)
        with resuming.held(self.path):
            try:
                if not self.record:
                    self._write({"files": {}})
                for leftover in (self.draft, *drafts):
                    remove(leftover)
                self.state.mkdir(exist_ok=True)
                yield
            finally:
                with suppress(OSError):
                    self._tidy(existed)

    def require_same(self, settings: dict[str, Any]) -> None:
        if self._trained:
            what = f"{self.path} holds another training"
            resuming.require_same(self.record["settings"], settings, what, _OVERWRITE)

    def amend(self, changes: dict[str, Any]) -> None:
        """Take other values for these settings, if the run has them and is unfinished."""
        record = self.record
        if "summary" not in record and changes.keys() <= record.get("settings", {}).keys():
            self._write(record | {"settings": record["settings"] | changes})

    def begin(self, settings: dict[str, Any], job: Job) -> None:
        """Go on with the run that has these settings; or, if the job may overwrite, set its files aside."""
        if not job.overwrite:
            self.require_same(settings)
        record, old = self.record, self._replaced
        redo = job.overwrite and not job.keep_finished and "summary" in record and not self.latest("best")
        if self._trained and not (redo or resuming.differences(record["settings"], settings)):
            return
        # The old run stays until the new one has saved something, and comes back if that never starts.
        if self._trained and not old.exists():
            write_json(old / TRAINING_FILE, record)
            keep = True
        else:
            keep = "settings" not in record and old.exists()  # a kill came while it was moved
        names = [*record["files"], METRICS_FILE]
        names += [SELFPLAY_REPORT] if record.get("settings", {}).get("kind") == "selfplay" else []
        self._write({"files": dict.fromkeys(names, "")})
        ours = {*(self.path / name for name in names), *self._own_state} - {self.data, old}
        for path in filter(Path.exists, _commit_last(ours)[::-1]):
            _move(path, old / path.relative_to(self.path)) if keep else remove(path)
        resuming.remove_files(self.path, names)
        self._write({"id": secrets.token_hex(4), "settings": settings, "files": {}})

    def keep_encoded(self, notes: dict[str, Any], settings: dict[str, Any]) -> None:
        """Of what is in `data`, which was made with these settings."""
        made = {"notes": notes, "settings": settings, "files": resuming.list_files(self.data)}
        write_json(self.data / _NOTE, made)

    def encoded(self) -> dict[str, Any] | None:
        """Those notes, if the run can go on with its `data` as it is."""
        with suppress(PRMError):
            note = Saved(self.data, 0).note
            if self._trained and note["settings"] == self.record["settings"]:
                return None if resuming.damage(self.data, note["files"]) else dict(note["notes"])
        return None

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

    def place(self, source: Path, name: str = "") -> None:
        """Move a file or folder of `state` to `name`, in place of what this run wrote there before."""
        record, new = self.record, resuming.list_files(source, name)
        for file in new.keys() - record["files"].keys():
            if (self.path / file).exists():
                raise InputError(f"{self.path / file} was not written by this run. Move it, and run again.")
        earlier = [Path(file) for file in record["files"] if name and Path(file).is_relative_to(name)]
        resuming.remove_files(self.path, map(str, _commit_last(earlier)[::-1]))
        others = {file: digest for file, digest in record["files"].items() if Path(file) not in earlier}
        self._write(record | {"files": others | new})
        for path in _commit_last(map(Path, new)):
            _move(source / path.relative_to(name), self.path / path)
        remove(source)

    def finish(self, summary: dict[str, Any]) -> None:
        """Move the kept model into place. Called again after an interruption, it goes on."""
        if "summary" not in self.record:
            self._write(self.record | {"summary": summary})
        if best := self.latest("best"):
            (best.path / _NOTE).unlink(missing_ok=True)
            self.place(best.path)
        _sync(self.path / TRAINING_FILE, self.path)
        for path in self._own_state:
            remove(path)
        with suppress(OSError):
            self.state.rmdir()

    def already_finished(self) -> bool:
        """If so, its files must be as they were written."""
        if "summary" in (record := self.record):
            self.finish(record["summary"])
            resuming.require_intact(self.path, self.record["files"], _OVERWRITE)
        return "summary" in record

    @property
    def _trained(self) -> bool:
        record, metrics = self.record, self.path / METRICS_FILE
        logged = metrics.exists() and metrics.stat().st_size > 0
        saved = "summary" in record or self.latest("update") or self.latest("best")
        return "settings" in record and bool(saved or logged)

    @property
    def _own_state(self) -> list[Path]:
        return [path for path in self.state.glob("*") if _OWN_STATE.fullmatch(path.name)]

    @property
    def _replaced(self) -> Path:
        return self.state / "replaced"

    def _write(self, record: dict[str, Any]) -> None:
        write_json(self.path / TRAINING_FILE, record | {"format_version": TRAINING_FORMAT_VERSION})

    def _tidy(self, existed: bool) -> None:
        remove(self.draft)
        if not self._trained or "summary" in self.record:
            remove(self.data)
        if not self._trained:
            remove(self.path / METRICS_FILE)
            if (old := self._replaced).exists():
                outputs = {path for path in old.rglob("*") if not path.is_relative_to(old / STATE_FOLDER)}
                for path in _commit_last({*filter(Path.is_file, outputs), *old.glob(f"{STATE_FOLDER}/*")}):
                    _move(path, self.path / path.relative_to(old))
                remove(old)
            else:
                remove(self.path / TRAINING_FILE)
        for path in [self.state] if existed else [self.state, self.path]:
            with suppress(OSError):
                path.rmdir()  # if it is empty


_WRITTEN_BY_VERSION_1 = re.compile(
    r"(?:policy/|prm-\d+/)?(?:(?:generation_|tokenizer_|adapter/adapter_)?config\.json|chat_template\.jinja"
    r"|(?:head|model(?:-\d+-of-\d+)?|adapter/adapter_model)\.safetensors|seen_problems\.txt|merges\.txt"
    r"|(?:model\.safetensors\.index|tokenizer|vocab|special_tokens_map|added_tokens|prm)\.json|tokenizer\.model)"
    r"|prm-\d+/(?:training\.json|metrics\.jsonl)"
)


def _migrated(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Version 1 did not list its files, so they are known by their names."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    ours, model = list(filter(_WRITTEN_BY_VERSION_1.fullmatch, names)), ""
    if record.get("settings", {}).get("kind") == "selfplay":
        ours, model = ours + [name for name in names if re.fullmatch(r"labels-\d+\.jsonl", name)], "policy/"
        for key in ("on_cut_off", "train"):  # a run is not refused for their new defaults
            record["settings"].pop(key, None)
    elif "settings" in record:
        record["settings"]["data"] = "encoded by an earlier release"  # so it cannot be compared
    if "summary" in record:
        index = folder / f"{model}model.safetensors.index.json"
        shards = re.findall(r"model-\d+-of-\d+\.safetensors", read_text(index)) if index.exists() else []
        needed = ["config.json", *(shards or ["model.safetensors"])]
        needed += [SPEC_FILE, HEAD_FILE] if "threshold" in record["summary"] else []
        ours += [model + name for name in needed]
    return record | {"files": dict.fromkeys(ours, "")}


def _commit_last(paths: Iterable[Path]) -> list[Path]:
    """Until the last of them is in a folder, nothing takes it for a checkpoint."""
    last = ["config.json", SPEC_FILE, TRAINING_FILE]
    return sorted(
        paths, key=lambda path: (last.index(path.name) if path.name in last else -1, -len(path.parts))
    )


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.replace(target)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
