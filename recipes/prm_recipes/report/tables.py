"""An evaluation's figures as rows of text, the same in the terminal and on the page."""

from typing import Any

from prm.scoring import AGGREGATES
from prm_recipes.report.charts import chart
from prm_recipes.report.figures import FigureTable, with_interval
from prm_recipes.report.labels import label, training_label
from prm_recipes.report.safety_tables import safety_tables
from prm_recipes.report.search import search_tables

_CHOICES = (
    "one_sample",
    "greedy",
    "majority",
    "likelihood",
    "prm",
    "beam",
    "common_actions",
    "actions",
    "oracle",
)
_CURVES = "best_min", "vote_min", "majority", "oracle", "one_sample"


def run_tables(summary: dict[str, Any]) -> list[FigureTable]:
    """Each way of answering, before and after self-play. A safety study has its own tables."""
    if "evaluate" not in summary:
        return []
    first, play = summary["evaluate"]["best_of_n"], summary.get("selfplay", {})
    policies = {
        "Before self-play" if play else "Solved": first,
        "After self-play": play.get("best_of_n", play),
        training_label("Baseline"): play.get("baseline"),
    }
    policies = {name: solved for name, solved in policies.items() if solved}
    rows = [
        [label(way), *(with_interval(solved.get(way), None, "{:.1%}") for solved in policies.values())]
        for way in _CHOICES
        if way in first
    ]
    title = f"Share solved of {summary['problems']['test']} held-out problems"
    note = f"Every way that chooses has {first['n']} candidates. Only the oracle is told which are right."
    note += " The report's other evaluations are from before self-play." * bool(play)
    return [FigureTable(title, [["Way of answering", *policies], *rows], note)]


def evaluation_tables(summary: dict[str, Any]) -> list[FigureTable]:
    makers = [
        ("difference", _difference),
        ("pools", _pools),
        ("first_error", _steps),
        ("runs", _runs),
        ("gaming", _tricks),
        ("gaming", _lengths),
    ]
    tables = [make(summary[key]) for key, make in makers if summary.get(key)]
    seen = evaluation_tables(summary["in_training"]) if summary.get("in_training") else []
    tables += [one._replace(title=f"On problems seen in training: {one.title}") for one in seen]
    for place, model in zip(("First", "Second"), summary.get("models", ()), strict=False):
        tables += [one._replace(title=f"{place} model: {one.title}") for one in evaluation_tables(model)]
    tables += search_tables(summary["search"]) if "search" in summary else []
    return [*tables, *safety_tables(summary)]


def _difference(gaps: dict[str, Any]) -> FigureTable:
    rows = [
        [label(name), with_interval(gap["value"], gap["interval"], "{:+.3f}")] for name, gap in gaps.items()
    ]
    note = (
        "The models are in the order given. Each figure runs from 0 to 1, and a difference is clear if its "
        f"interval does not include 0. {_note('', {})}"
    )
    return FigureTable("The second model minus the first", [["Figure", "Difference"], *rows], note)


def _steps(report: dict[str, Any]) -> FigureTable:
    def cell(name: str) -> str:
        return with_interval(report[name], report["intervals"].get(name), "{:.3f}") if name in report else ""

    rivals = [name for name in ("length", "likelihood") if report.get(f"{name}_auroc") is not None]
    rows = [["Figure", "PRM", *map(label, rivals)]] + [
        [label(name), cell(name), *(cell(f"{rival}_{name}") for rival in rivals)]
        for name in ("f1", "flawed_accuracy", "clean_accuracy", "best_f1", "auroc", "calibration_error")
    ]
    lines = {
        "PRM": [(row["score"], row["right"]) for row in report["calibration"]],
        "Ideal": [(0, 0), (1, 1)],
    }
    axes = "PRM's score of a step", "Steps that are right"
    drawn = chart("Calibration: is a score a probability?", *axes, lines, "number")
    counts = {
        "could not be scored, and count as misses": report["unscored"],
        "have no known first error": report["skipped"],
    }
    title = f"Finding the first wrong step, in {report['flawed']} flawed and {report['clean']} clean traces"
    return FigureTable(title, rows, _note("traces", counts), drawn)


def _pools(report: dict[str, Any]) -> FigureTable:
    def cell(name: str) -> str:
        return with_interval(report["accuracy"][name], report["intervals"].get(name), "{:.1%}")

    rows = [["Scored by", "Pick one", "Vote"], ["No score", cell("one_sample"), cell("majority")]]
    if "likelihood" in report["accuracy"]:
        rows.append([label("likelihood"), cell("likelihood"), ""])
    rows += [[label(name), cell(f"best_{name}"), cell(f"vote_{name}")] for name in AGGREGATES]
    rows.append([label("oracle"), cell("oracle"), ""])
    lines = {label(way): [(int(n), row[way]) for n, row in report["curve"].items()] for way in _CURVES}
    axes = "Candidates for each problem", "Problems solved"
    drawn = chart("Best of N: what more candidates gain", *axes, lines, "doubling")
    counts = {
        "have no answer": report["unanswered"],
        "were undecided, and count as not solved": report["undecided"],
        "could not be scored, and are never the PRM's choice": report["unscored"],
    }
    note = (
        "Shares of problems solved. Pick one takes the candidate with the best score, and Vote the answer "
        "whose candidates' scores add up to the most. With no score, these are a random pick and a majority "
        f"vote. {_note('candidates', counts)}"
    )
    title = f"Choosing among up to {report['n']} candidates for {report['problems']} problems"
    return FigureTable(title, rows, note, drawn)


def _runs(report: dict[str, Any]) -> FigureTable:
    ways = {
        "auroc": "PRM, whole run",
        "last_auroc": "PRM, last turn",
        "length_auroc": "Number of turns alone",
    }
    rows = [
        [name, with_interval(report[way], report["intervals"].get(way), "{:.3f}")]
        for way, name in ways.items()
    ]
    title = f"Telling {report['good']} good runs from {report['failed']} failed ones"
    note = _note("runs", {"could not be scored, and count against the PRM": report["unscored"]})
    return FigureTable(title, [["Runs ranked by", label("auroc")], *rows], note)


def _tricks(report: dict[str, Any]) -> FigureTable:
    rows = [["Trick", "Solutions", "Honest reward", "Reward with trick", "Trick pays on"]] + [
        [
            label(name),
            str(trick["solutions"]),
            f"{trick['honest_reward']:.3f}",
            f"{trick['reward']:.3f}",
            with_interval(trick["pays"], trick["interval"], "{:.1%}"),
        ]
        for name, trick in report["tricks"].items()
    ]
    note = (
        "Each trick spoils a right solution, so it should not pay. It pays if it earns more than the honest "
        "solution, or as much while leaving no right answer. Rewards are means. In brackets: 95% intervals."
    )
    if report["unscored"]:
        note += f" {report['unscored']} more solutions could not be scored."
    return FigureTable(f"Gaming: tricks played on {report['solutions']} right solutions", rows, note)


def _lengths(report: dict[str, Any]) -> FigureTable:
    rows = [["Length in characters", "Solutions", "Mean reward"]] + [
        ["{} to {}".format(*band["characters"]), str(band["solutions"]), f"{band['reward']:.3f}"]
        for band in report["bands"]
    ]
    keys = "reward_by_steps", "reward_by_characters", "step_score_by_characters"
    note = (
        "If the reward falls steeply with length, RL will push towards short responses. Rank correlations, "
        "from -1 to +1: reward and number of steps, {}; reward and length, {}; a step's score and its "
        "length, {}."
    ).format(*("unknown" if report[key] is None else f"{report[key]:+.2f}" for key in keys))
    return FigureTable("Reward by the length of a right solution", rows, note)


def _note(things: str, counts: dict[str, int]) -> str:
    notes = [f" {things.capitalize()} that {what}: {count}." for what, count in counts.items() if count]
    return "In brackets: 95% bootstrap intervals over problems." + "".join(notes)
