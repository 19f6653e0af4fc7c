"""Summaries in the terminal."""

from collections.abc import Callable, Iterable
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.constrain import Constrain
from rich.table import Column, Table
from rich.text import Text

from prm_recipes.report.facts import field_facts, run_facts, selfplay_facts
from prm_recipes.report.figures import FigureTable
from prm_recipes.report.labels import relabelled
from prm_recipes.report.safety_tables import method_tables, study_facts
from prm_recipes.report.search import search_facts, search_tables
from prm_recipes.report.tables import evaluation_tables, run_tables
from prm_recipes.report.verdict import selfplay_verdict

_PROSE_WIDTH = 100


def run_report(summary: dict[str, Any]) -> Group:
    if "safety" in summary:
        tables, facts = list(method_tables(summary["safety"])), study_facts(summary)
    else:
        tables, facts = run_tables(summary), run_facts(summary)
    facts["More tables, and charts"] = "report.html, in the run's folder"
    return Group(_verdict(summary["verdict"]), _tables(tables), _grid(facts.items()))


def evaluation_report(summary: dict[str, Any]) -> Group:
    return Group(_verdict(summary.get("verdict", [])), _tables(evaluation_tables(summary)))


def _verdict(lines: list[str]) -> Group:
    return Group(*(_prose(relabelled(line), "bold") for line in lines), *[Text()] * bool(lines))


def _tables(tables: list[FigureTable]) -> Group:
    parts: list[RenderableType] = []
    for title, (header, *rows), note, _ in tables:
        columns = (Column(_text(name), overflow="fold") for name in header)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for row in rows:
            table.add_row(*map(_text, row))
        parts += [_text(title, "bold"), *[table] * bool(rows), _prose(note), Text()]
    return Group(*parts)


def search_report(summary: dict[str, Any]) -> Group:
    return Group(_tables(search_tables(summary)), _grid(search_facts(summary).items()))


def plain_report(summary: dict[str, Any]) -> Table:
    return _grid(field_facts(summary))


def _grid(facts: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column()
    grid.add_column(overflow="fold")
    for name, value in facts:
        grid.add_row(_text(name), _text(value))
    return grid


def _text(text: str, style: str = "") -> Text:
    """So that a user's brackets are not read as markup, nor control characters by the terminal."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)


def _prose(text: str, style: str = "") -> Constrain:
    return Constrain(_text(text, style), _PROSE_WIDTH)


def _selfplay_report(summary: dict[str, Any]) -> RenderableType:
    if "rounds" not in summary:  # a dry run
        return plain_report(summary)
    return Group(_verdict(selfplay_verdict(summary)), _grid(selfplay_facts(summary).items()))


# By command; the others get `plain_report`.
REPORTS: dict[str, Callable[[dict[str, Any]], RenderableType]] = {
    "run": run_report,
    "evaluate": evaluation_report,
    **{f"safety_{name}": evaluation_report for name in ("evaluate", "lock_in", "self_jailbreaks")},
    "search": search_report,
    "selfplay": _selfplay_report,
}
