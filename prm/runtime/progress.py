"""Progress bars and log messages, on stderr."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from prm.errors import without_keys

console = Console(stderr=True, force_jupyter=False)  # in a notebook, rich's bars would need ipywidgets
_open: list[Progress] = []

# A log file cannot be redrawn, so it gets a fresh copy of the bar this often.
LOG_EVERY_SECONDS = 30.0


class _WithoutKeys(logging.Formatter):
    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._reword = reword

    def format(self, record: logging.LogRecord) -> str:
        return self._reword(without_keys(super().format(record)))


def show_logs(quiet: bool = False, reword: Callable[[str], str] = str) -> None:
    """`quiet` is for the ranks that would only repeat the first."""
    console.quiet = quiet
    handler: logging.Handler = RichHandler(console=console, show_time=False, show_path=False)
    if not console.is_terminal:
        handler = logging.StreamHandler()  # one line a message, which a log can be searched for
    handler.setFormatter(_WithoutKeys(reword))
    for package in ("prm", "prm_train", "prm_serve", "prm_recipes", "prm_cli"):
        logging.getLogger(package).handlers = [logging.NullHandler() if quiet else handler]


class Bar:
    def __init__(self, display: Progress, title: str, total: int | None) -> None:
        self._display = display
        self._printed = time.monotonic()
        self.task = display.add_task(title, total=total, note="")

    def advance(self, count: int = 1, note: str | None = None) -> None:
        self._display.advance(self.task, count)
        if note is not None:
            self._display.update(self.task, note=note)
        if (
            not (console.is_terminal or self._display.finished)
            and time.monotonic() - self._printed > LOG_EVERY_SECONDS
        ):
            self._printed = time.monotonic()
            console.print(self._display.get_renderable())

    def stop_early(self) -> None:
        done = next(task.completed for task in self._display.tasks if task.id == self.task)
        self._display.update(self.task, total=done)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Bar]:
    """A bar that stays on screen. One opened inside another is drawn below it, and then goes."""
    if _open:
        bar = Bar(_open[0], f"  {title}", total)
        try:
            yield bar
        finally:
            _open[0].remove_task(bar.task)
        return
    display = Progress(
        TextColumn("{task.description:<18}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    _open.append(display)
    try:
        with display:
            yield Bar(display, title, total)
    finally:
        _open.clear()
