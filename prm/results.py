"""What the library's functions return."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

from prm.errors import PRMError
from prm.records import Record

R = TypeVar("R", bound=Record)
S = TypeVar("S", bound="Result")


class Result(BaseModel):
    """Figures. `result.name` is typed, and `result["name"]` is what the command's `--json` prints."""

    def __getitem__(self, name: str) -> Any:
        return self.model_dump(mode="json")[name]


class Written(Result):
    """The summary of a training. It can be given wherever the path of its model can."""

    path: Path = Field(Path(), exclude=True)
    skipped_rows: int = 0

    def __fspath__(self) -> str:
        return str(self.path)


class Output(Generic[R, S]):
    """It also unpacks as `traces, summary`. Traces in a file are read when they are first used."""

    def __init__(self, kind: type[R], summary: S, path: Path, temporary: bool) -> None:
        self.summary, self._kind, self._path = summary, kind, path.absolute()
        self._written = self._stamp()
        if temporary:
            self.traces  # noqa: B018

    @cached_property
    def traces(self) -> list[R]:
        if self._stamp() != self._written:
            raise PRMError(
                f"{self._path} has changed since this call wrote it, so the result cannot be read from it."
            )
        with self._path.open(encoding="utf-8", newline="\n") as lines:
            return list(map(self._kind.from_line, lines))

    def _stamp(self) -> object:
        return self._path.exists() and ((found := self._path.stat()).st_size, found.st_mtime_ns)

    def __getitem__(self, name: str) -> Any:
        return self.summary[name]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.traces, self.summary))

    def __repr__(self) -> str:
        return f"Output(summary={self.summary!r})"
