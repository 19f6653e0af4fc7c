"""A table of figures, the same in the terminal and on the page."""

from typing import NamedTuple


class FigureTable(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    note: str


def with_interval(value: float | None, interval: list[float] | None, form: str) -> str:
    if value is None:
        return "-"
    return form.format(value) + (f" ({' to '.join(map(form.format, interval))})" if interval else "")
