"""A search's accuracy against its tokens, for each method that it ran."""

import math
from collections.abc import Iterator
from typing import Any

from prm_recipes.report.charts import Chart, Point, chart
from prm_recipes.report.facts import in_words
from prm_recipes.report.figures import FigureTable, with_interval


def search_facts(summary: dict[str, Any]) -> dict[str, str]:
    return {
        f"Choices of {summary['method']}": in_words(summary["outcomes"]),
        "Its traces left out": f"{summary['cut_off_traces']} cut off, {summary['unscored_traces']} unscored",
        "Tokens that the PRM computed": f"{summary['computed_tokens']:,}",
    }


def search_tables(summary: dict[str, Any]) -> list[FigureTable]:
    rows = [["Method", "N", "Accuracy", "Tokens for each problem"]] + [
        [
            method,
            str(point["n"]),
            "no answers"
            if point["accuracy"] is None
            else with_interval(point["accuracy"], point["interval"], "{:.1%}"),
            f"{point['generated_tokens'] / summary['problems']:,.0f}",
        ]
        for method, curve in _curves(summary).items()
        for point in curve
    ]
    note = "In brackets: 95% Wilson intervals. The tokens are those that the policy generated."
    return [*_at_equal_tokens(summary), FigureTable(f"Search on {summary['problems']} problems", rows, note)]


def search_charts(summary: dict[str, Any]) -> Iterator[Chart]:
    if lines := _lines(summary):
        yield chart("Accuracy against tokens", "generated tokens for each problem", lines, doubling=True)


def _at_equal_tokens(summary: dict[str, Any]) -> Iterator[FigureTable]:
    """At the most tokens that every method has reached."""
    import numpy as np  # every command loads this file, and a bare install has none

    if len(lines := _lines(summary)) < 2:
        return
    tokens = min(line[-1][0] for line in lines.values())
    reached = {
        method: np.interp(math.log(tokens), [math.log(x) for x, _ in line], [y for _, y in line])
        for method, line in lines.items()
        if line[0][0] <= tokens
    }
    rows = [[method, f"{reached[method]:.1%}"] for method in sorted(reached, key=lambda one: -reached[one])]
    rows += [[method, "needs more tokens"] for method in lines if method not in reached]
    note = "Read off each method's curve, between its two nearest points."
    yield FigureTable(f"At {tokens:,.0f} tokens for each problem", [["Method", "Accuracy"], *rows], note)


def _curves(summary: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    return {summary["method"]: summary["curve"], **summary.get("compared", {})}


def _lines(summary: dict[str, Any]) -> dict[str, list[Point]]:
    lines = {
        method: sorted(
            (point["generated_tokens"] / summary["problems"], point["accuracy"])
            for point in curve
            if point["accuracy"] is not None and point["generated_tokens"]
        )
        for method, curve in _curves(summary).items()
    }
    return {method: line for method, line in lines.items() if line}
