"""Summaries in the terminal."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prm_cli.report.tables import evaluation_tables

_CHOICES = {
    "one_sample": "One sample",
    "greedy": "Greedy",
    "majority": "Majority",
    "likelihood": "Likelihood",
    "prm": "PRM",
    "oracle": "Oracle",
}


def run_report(summary: dict[str, Any]) -> Group:
    best = summary["evaluate"]["best_of_n"]
    choices = Table(*_CHOICES.values(), box=box.SIMPLE_HEAD)
    choices.add_row(*(f"{best[key]:.1%}" for key in _CHOICES))
    title = f"\nBest of {best['n']} on {summary['problems']['test']} held-out problems"
    return Group(Text(title, style="bold"), choices, _grid(run_facts(summary)))


def run_facts(summary: dict[str, Any]) -> dict[str, str]:
    evaluation, labels = summary["evaluate"], summary["label"]
    best = evaluation["best_of_n"]
    facts = {
        "Labels": f"{labels['traces']} traces: {labels['good_steps']} good steps, {labels['bad_steps']} bad",
        "Rollouts": _counts(labels["rollouts"]),
        "Held-out samples": _counts(evaluation["samples"]),
        "First-error F1": _first_error(evaluation["first_error"], summary["train"]["threshold"]),
    }
    if play := summary.get("selfplay"):
        gain = 100 * (play["one_sample"] - best["one_sample"])
        swaps = sum(played["model_version"] is not None for played in play["rounds"])
        facts["Self-play"] = f"{len(play['rounds'])} rounds of {play['advantage']} rewards, {swaps} PRM swaps"
        facts["  one sample"] = f"{best['one_sample']:.1%} -> {play['one_sample']:.1%} ({gain:+.1f} points)"
        facts["  greedy"] = f"{best['greedy']:.1%} -> {play['greedy']:.1%}"
    facts["Time"] = f"{summary['seconds']:.0f} s"
    return facts


def evaluation_report(summary: dict[str, Any]) -> Group:
    parts: list[RenderableType] = []
    for title, (header, *rows), note in evaluation_tables(summary):
        table = Table(*header, box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*row)
        parts += [Text(title, style="bold"), table, Text(note)]
    return Group(*parts)


def plain_report(summary: dict[str, Any]) -> Table:
    return _grid(dict(_flatten(summary)))


def _first_error(metrics: dict[str, Any] | None, threshold: float) -> str:
    if metrics is None:
        return "not measured: the true first errors of these problems are unknown"
    if metrics["f1"] is None:
        return "not measured: it needs both flawed and clean traces"
    return (
        f"{metrics['f1']:.3f} (flawed {metrics['flawed_accuracy']:.1%}, "
        f"clean {metrics['clean_accuracy']:.1%}, threshold {threshold:.2f})"
    )


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())


def _grid(facts: dict[str, str]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column()
    grid.add_column(overflow="fold")
    for name, value in facts.items():
        grid.add_row(Text(name), Text(value))  # as Text, so that brackets are not read as markup
    return grid


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, tuple):
        yield key, " to ".join(map(str, value))
    elif isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _flatten(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)
