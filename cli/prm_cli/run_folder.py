"""A run's folder, and its memory of which stages have finished."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prm.data.files import locked, read_text, remove, require_new, write_json
from prm.errors import InputError
from prm.labelling.journal import journal_path
from prm.model.folders import TRAINING_FILE
from prm.progress import console
from prm.settings import differences

RUN_FORMAT_VERSION = 2
RECORD_FILE = "run.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stages: dict[str, Any] = self._read() if (path / RECORD_FILE).exists() else {}
        self._write()

    def stage(
        self, name: str, settings: dict[str, Any], output: str | None, work: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """The stage's summary: remembered if it has finished with these settings, or else by doing it."""
        record = self._stages.get(name, {})
        if "summary" in record:
            if changed := differences(record["settings"], settings):
                raise InputError(
                    f"{self.path} holds a {name} stage made with other settings: {'; '.join(changed)}. "
                    "Use another --out."
                )
            if output and not (self.path / output).exists():
                raise InputError(f"{self.path / output} has been removed. Restore it, or use another --out.")
            console.print(f"Already done: {name}")
            return dict(record["summary"])
        if output and record:
            # Labelling goes on from its journal, and training from its record. Any other stage starts again.
            if not (
                journal_path(self.path / output).exists() or (self.path / output / TRAINING_FILE).exists()
            ):
                for path in (self.path / output, *self.path.glob(f".{output}.*.partial")):
                    remove(path)
        elif output and (self.path / output).exists():
            raise InputError(f"{self.path / output} was not made by this run. Move it, or use another --out.")
        self._stages[name] = {"settings": settings}
        self._write()
        start = time.monotonic()
        summary = work() | {"seconds": round(time.monotonic() - start, 1)}
        self._stages[name] = {"settings": settings, "summary": summary}
        self._write()
        return summary

    def _read(self) -> dict[str, Any]:
        path = self.path / RECORD_FILE
        try:
            record = json.loads(read_text(path))
            if record["format_version"] > RUN_FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer release: upgrade stepwise-prm.")
            return dict(_migrated(record)["stages"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not the record of a run. Use another --out.") from None

    def _write(self) -> None:
        write_json(self.path / RECORD_FILE, {"format_version": RUN_FORMAT_VERSION, "stages": self._stages})


def _migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 skipped cut-off samples by default. A stage that it finished is not refused for that."""
    for stage in record["stages"].values() if record["format_version"] == 1 else ():
        if (selfplay := stage["settings"].get("selfplay")) and selfplay["on_cut_off"] == "skip":
            del selfplay["on_cut_off"]
    return record


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """A new or unfinished run, locked against a second command."""
    if not (path / RECORD_FILE).exists():
        require_new(path, folder=True)
    path.mkdir(exist_ok=True)
    with locked(path):
        yield RunFolder(path)
