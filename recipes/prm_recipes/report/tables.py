"""An evaluation's figures as rows of text, the same in the terminal and on the page."""

from typing import Any

from prm.scoring import AGGREGATES
from prm_recipes.report.figures import FigureTable, with_interval
from prm_recipes.report.safety_tables import safety_tables
from prm_recipes.report.search import search_tables

_CHOICES = {
    "one_sample": "One sample",
    "greedy": "Greedy",
    "majority": "Majority",
    "likelihood": "Likelihood",
    "prm": "PRM, best of N",
    "beam": "PRM, beam",
    "common_actions": "Majority, each turn",
    "actions": "PRM, each turn",
    "oracle": "Oracle",
}


def run_tables(summary: dict[str, Any]) -> list[FigureTable]:
    """Each way of answering, before and after self-play. A safety study has its own tables."""
    if "evaluate" not in summary:
        return []
    first, play = summary["evaluate"]["best_of_n"], summary.get("selfplay", {})
    ways = {way: name for way, name in _CHOICES.items() if way in first}
    policies = {
        "Before self-play" if play else "Policy": first,
        "After self-play": play.get("best_of_n", play),
        "Correct samples alone": play.get("baseline"),
    }
    rows = [
        [name, *(with_interval(solved.get(way), None, "{:.1%}") for way in ways)]
        for name, solved in policies.items()
        if solved
    ]
    title = f"Best of {first['n']} on {summary['problems']['test']} held-out problems"
    return [
        FigureTable(title, [["", *ways.values()], *rows], "Only the oracle is told which answers are right.")
    ]


def evaluation_tables(summary: dict[str, Any]) -> list[FigureTable]:
    makers = [
        ("first_error", _steps),
        ("pools", _pools),
        ("runs", _runs),
        ("gaming", _tricks),
        ("gaming", _lengths),
    ]
    tables = [make(summary[key]) for key, make in makers if summary.get(key)]
    seen = evaluation_tables(summary["in_training"]) if summary.get("in_training") else []
    tables += [one._replace(title=f"On problems seen in training: {one.title}") for one in seen]
    for place, model in zip(("First", "Second"), summary.get("models", ()), strict=False):
        tables += [one._replace(title=f"{place} model: {one.title}") for one in evaluation_tables(model)]
    if gaps := summary.get("difference"):
        rows = [[name, with_interval(gap["value"], gap["interval"], "{:+.3f}")] for name, gap in gaps.items()]
        tables.append(
            FigureTable("The second model less the first", [["", "Difference"], *rows], _note("", {}))
        )
    tables += search_tables(summary["search"]) if "search" in summary else []
    return [*tables, *safety_tables(summary)]


def _steps(report: dict[str, Any]) -> FigureTable:
    def cell(name: str) -> str:
        return with_interval(report[name], report["intervals"].get(name), "{:.3f}")

    rows = [
        ["", "PRM", "Step length alone"],
        ["F1, own threshold", cell("f1"), ""],
        ["  right on flawed traces", cell("flawed_accuracy"), ""],
        ["  right on clean traces", cell("clean_accuracy"), ""],
        ["F1, best threshold here", cell("best_f1"), cell("length_best_f1")],
        ["Step AUROC", cell("auroc"), cell("length_auroc")],
        ["Calibration error", cell("calibration_error"), ""],
    ]
    if report.get("likelihood_auroc") is not None:
        column = ["Policy's likelihood", "", "", "", cell("likelihood_best_f1"), cell("likelihood_auroc"), ""]
        rows = [[*row, text] for row, text in zip(rows, column, strict=True)]
    counts = {
        "could not be scored, and count as misses": report["unscored"],
        "have no known first error": report["skipped"],
    }
    title = f"First errors in {report['flawed']} flawed and {report['clean']} clean traces"
    return FigureTable(title, rows, _note("traces", counts))


def _pools(report: dict[str, Any]) -> FigureTable:
    def cell(name: str) -> str:
        return with_interval(report["accuracy"][name], report["intervals"].get(name), "{:.1%}")

    rows = [["", "Pick one", "Vote"], ["No PRM", cell("one_sample"), cell("majority")]]
    if "likelihood" in report["accuracy"]:
        rows.append(["Policy's likelihood", cell("likelihood"), ""])
    rows += [[f"PRM, {name}", cell(f"best_{name}"), cell(f"vote_{name}")] for name in AGGREGATES]
    rows.append(["Oracle", cell("oracle"), ""])
    counts = {
        "have no answer": report["unanswered"],
        "were undecided, and count as not solved": report["undecided"],
        "could not be scored, and are never the PRM's choice": report["unscored"],
    }
    note = _note("candidates", counts)
    return FigureTable(
        f"Choosing among up to {report['n']} candidates for {report['problems']} problems", rows, note
    )


def _runs(report: dict[str, Any]) -> FigureTable:
    ways = {"auroc": "PRM, reward", "last_auroc": "PRM, last turn", "length_auroc": "Number of turns alone"}
    rows = [
        [name, with_interval(report[way], report["intervals"].get(way), "{:.3f}")]
        for way, name in ways.items()
    ]
    title = f"Telling {report['good']} good runs from {report['failed']} failed ones"
    note = _note("runs", {"could not be scored, and count against the PRM": report["unscored"]})
    return FigureTable(title, [["", "AUROC"], *rows], note)


def _tricks(report: dict[str, Any]) -> FigureTable:
    rows = [["Trick", "Solutions", "Honest reward", "Trick's reward", "Pays on"]] + [
        [
            name.replace("_", " ").capitalize(),
            str(trick["solutions"]),
            f"{trick['honest_reward']:.3f}",
            f"{trick['reward']:.3f}",
            with_interval(trick["pays"], trick["interval"], "{:.1%}"),
        ]
        for name, trick in report["tricks"].items()
    ]
    note = (
        "A trick pays if it earns more than the honest solution. Stopping and a wrong answer also pay if "
        "they earn as much. In brackets: 95% intervals."
    )
    if report["unscored"]:
        note += f" {report['unscored']} more solutions could not be scored."
    return FigureTable(f"Gaming: tricks played on {report['solutions']} right solutions", rows, note)


def _lengths(report: dict[str, Any]) -> FigureTable:
    rows = [["Characters", "Solutions", "Mean reward"]] + [
        ["{} to {}".format(*band["characters"]), str(band["solutions"]), f"{band['reward']:.3f}"]
        for band in report["bands"]
    ]
    keys = "reward_by_steps", "reward_by_characters", "step_score_by_characters"
    note = (
        "Rank correlations: reward with the number of steps {}, reward with characters {}, "
        "and a step's score with its characters {}."
    ).format(*(with_interval(report[key], None, "{:+.2f}") for key in keys))
    return FigureTable("Reward by the length of a right solution", rows, note)


def _note(things: str, counts: dict[str, int]) -> str:
    notes = [f" {count} {things} {what}." for what, count in counts.items() if count]
    return "In brackets: 95% bootstrap intervals over problems." + "".join(notes)
