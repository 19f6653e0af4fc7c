"""A search's accuracy against its tokens, for each method that it ran."""

import math
from collections.abc import Iterator
from typing import Any

from prm_recipes.report.charts import Point, chart
from prm_recipes.report.figures import FigureTable, with_interval
from prm_recipes.report.labels import in_words, method_label


def search_facts(summary: dict[str, Any]) -> dict[str, str]:
    return {
        "Method": method_label(summary["method"]),
        "  chosen answers": in_words(summary["outcomes"]),
        "  candidates left out": in_words(
            {name: summary[f"{name}_traces"] for name in ("cut_off", "unscored")}
        ),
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
    note = (
        "N is the budget, in candidates. The tokens are those that the policy generated. "
        "In brackets: 95% Wilson intervals."
    )
    first, *rest = (
        *_at_equal_tokens(summary),
        FigureTable(f"Search on {summary['problems']} problems", rows, note),
    )
    if lines := _lines(summary):
        axes = "Generated tokens for each problem (log scale)", "Problems solved"
        first = first._replace(chart=chart("Accuracy against tokens", *axes, lines, "doubling"))
    return [first, *rest]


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
    note = "The methods at equal cost. Each figure is interpolated between that method's two nearest budgets."
    yield FigureTable(
        f"Accuracy at {tokens:,.0f} tokens for each problem", [["Method", "Accuracy"], *rows], note
    )


def _curves(summary: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    curves = {summary["method"]: summary["curve"], **summary.get("compared", {})}
    return {method_label(method): curve for method, curve in curves.items()}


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
