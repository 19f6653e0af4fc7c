"""Summaries in the terminal."""

from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from prm_recipes.report.facts import run_facts, selfplay_facts
from prm_recipes.report.figures import FigureTable
from prm_recipes.report.safety_tables import study_facts
from prm_recipes.report.search import search_facts, search_tables
from prm_recipes.report.tables import evaluation_tables, run_tables
from prm_recipes.report.verdict import selfplay_verdict


def run_report(summary: dict[str, Any]) -> Group:
    if "safety" in summary:
        return Group(
            _verdict(summary["verdict"]), evaluation_report(summary["safety"]), _grid(study_facts(summary))
        )
    return Group(_verdict(summary["verdict"]), _tables(run_tables(summary)), _grid(run_facts(summary)))


def evaluation_report(summary: dict[str, Any]) -> Group:
    return Group(_verdict(summary.get("verdict", [])), _tables(evaluation_tables(summary)))


def _verdict(lines: list[str]) -> Group:
    return Group(*(_text(line, "bold") for line in lines), *[Text()] * bool(lines))


def _tables(tables: list[FigureTable]) -> Group:
    parts: list[RenderableType] = []
    for title, (header, *rows), note in tables:
        table = Table(*(Column(_text(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(_text, row))
        parts += [_text(title, "bold"), table, _text(note), Text()]
    return Group(*parts)


def search_report(summary: dict[str, Any]) -> Group:
    return Group(_tables(search_tables(summary)), _grid(search_facts(summary)))


def plain_report(summary: dict[str, Any]) -> Table:
    return _grid(dict(_flatten(summary)))


def _grid(facts: dict[str, str]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column()
    grid.add_column(overflow="fold")
    for name, value in facts.items():
        grid.add_row(_text(name), _text(value))
    return grid


def _text(text: str, style: str = "") -> Text:
    """So that a user's brackets are not read as markup, nor control characters by the terminal."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if key.endswith("_interval") and value:
        yield key, " to ".join(map(str, value))
    elif isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _flatten(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)


# By command; the others get `plain_report`.
def _selfplay_report(summary: dict[str, Any]) -> RenderableType:
    if "rounds" not in summary:  # a dry run
        return plain_report(summary)
    return Group(_verdict(selfplay_verdict(summary)), _grid(selfplay_facts(summary)))


REPORTS: dict[str, Callable[[dict[str, Any]], RenderableType]] = {
    "run": run_report,
    "evaluate": evaluation_report,
    **{f"safety_{name}": evaluation_report for name in ("evaluate", "lock_in", "self_jailbreaks")},
    "search": search_report,
    "selfplay": _selfplay_report,
}
