"""A table of figures, the same in the terminal and on the page."""

from typing import NamedTuple

from prm_recipes.report.charts import Chart


class FigureTable(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    note: str
    chart: Chart | None = None  # only the page draws it


def with_interval(value: float | None, interval: list[float] | None, form: str) -> str:
    if value is None:
        return "-"
    return form.format(value) + (f" ({' to '.join(map(form.format, interval))})" if interval else "")
