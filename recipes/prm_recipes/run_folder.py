"""A run's folder, and its record of which stages have finished."""

import glob
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import remove, require_new, write_json
from prm.model.folders import TRAINING_FILE, model_identity
from prm.runtime import resuming
from prm.runtime.journal import journal_path
from prm.runtime.progress import console
from prm.settings import is_url
from prm_train.engine.folder import TrainingFolder

RUN_FORMAT_VERSION = 2
RECORD_FILE = "run.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stages: dict[str, Any] = self._read() if (path / RECORD_FILE).exists() else {}
        if not self._stages:
            self._write()

    def stage(
        self, name: str, settings: dict[str, Any], output: str | None, work: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """The stage's summary: remembered if it has finished with these settings, or else by doing it."""
        record = self._stages.get(name, {})
        if "summary" in record:
            what = f"{self.path} holds a {name} stage made with other settings"
            resuming.require_same(record["settings"], settings, what)
            resuming.require_intact(self.path, record.get("files") or self._files(output))
            console.print(f"Already done: {name}")
            return dict(record["summary"])
        if output:
            self._clear(self.path / output, begun=bool(record))
        self._stages[name] = {"settings": settings}
        self._write()
        start = time.monotonic()
        summary = work() | {"seconds": round(time.monotonic() - start, 1)}
        self._stages[name] = {"settings": settings, "summary": summary, "files": self._files(output)}
        self._write()
        return summary

    def _clear(self, out: Path, begun: bool) -> None:
        """Labelling goes on from its journal and training from its record. Each refuses other settings."""
        resumes = journal_path(out).exists() or (out / TRAINING_FILE).exists()
        empty = out.is_dir() and not any(out.iterdir())
        if out.exists() and not (begun and (resumes or empty)):
            raise InputError(
                f"{out} already exists, and is in the way of this run. Move it, or use another `out=`."
            )
        for draft in self.path.glob(f".{glob.escape(out.name)}.*.partial"):
            remove(draft)

    def _files(self, output: str | None) -> resuming.Files:
        if not output:
            return {}
        if not (out := self.path / output).exists():
            return {output: ""}
        if (out / TRAINING_FILE).exists():
            return {
                f"{output}/{name}": digest for name, digest in TrainingFolder(out).record["files"].items()
            }
        return resuming.list_files(out, output)

    def _read(self) -> dict[str, Any]:
        record = resuming.read_record(path := self.path / RECORD_FILE, RUN_FORMAT_VERSION)
        try:
            for settings in [stage["settings"] for stage in record["stages"].values()]:
                if record["format_version"] == 1:
                    _migrate(settings)
            return dict(record["stages"])
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not the record of a run. Use another `out=`.") from None

    def _write(self) -> None:
        write_json(self.path / RECORD_FILE, {"format_version": RUN_FORMAT_VERSION, "stages": self._stages})


def _migrate(settings: dict[str, Any]) -> None:
    """Version 1 knew models and files by their names, and skipped cut-off samples by default."""
    if is_url(policy := settings["policy"]):
        del settings["policy"]
    elif policy != "tiny" and Path(policy).is_dir():
        with suppress(InputError):
            settings["policy"] = model_identity(policy)
    sections = [value for key, value in settings.items() if key != "verifier"]
    while sections:
        if isinstance(section := sections.pop(), dict):
            for key in ("model", "deepspeed", "carry_to"):
                if section.get(key):
                    del section[key]
            if section.get("on_cut_off") == "skip":
                del section["on_cut_off"]
            sections += section.values()


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """A new or unfinished run, held against a second command."""
    if not (path / RECORD_FILE).exists():
        require_new(path, folder=True)
    path.mkdir(exist_ok=True)
    with resuming.held(path):
        yield RunFolder(path)
