"""An evaluation's figures as rows of text, the same in the terminal and on the page."""

from typing import Any, get_args

from prm.scoring import Aggregate
from prm_cli.report.figures import Figures, with_interval
from prm_cli.report.safety_tables import safety_tables


def evaluation_tables(summary: dict[str, Any]) -> list[Figures]:
    steps, pools = summary.get("first_error"), summary.get("pools")
    return [*([_steps(steps)] if steps else []), *([_pools(pools)] if pools else []), *safety_tables(summary)]


def _steps(report: dict[str, Any]) -> Figures:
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
    left_out = {
        "could not be scored": report["unscored"],
        "have no known first error": report["skipped"] - report["unscored"],
    }
    title = f"First errors in {report['flawed']} flawed and {report['clean']} clean traces"
    return Figures(title, rows, _note("traces", left_out))


def _pools(report: dict[str, Any]) -> Figures:
    def cell(name: str) -> str:
        return with_interval(report["accuracy"][name], report["intervals"].get(name), "{:.1%}")

    rows = [["", "Pick one", "Vote"], ["No PRM", cell("one_sample"), cell("majority")]]
    if "likelihood" in report["accuracy"]:
        rows.append(["Policy's likelihood", cell("likelihood"), ""])
    rows += [[f"PRM, {name}", cell(f"best_{name}"), cell(f"vote_{name}")] for name in get_args(Aggregate)]
    rows.append(["Oracle", cell("oracle"), ""])
    left_out = {
        "have no answer": report["unanswered"],
        "were undecided, and count as not solved": report["undecided"],
        "were not scored": report["unscored"],
    }
    note = _note("candidates", left_out)
    if report["skipped"]:
        note += f" {report['skipped']} problems with no scored candidate are left out."
    return Figures(
        f"Choosing among up to {report['n']} candidates for {report['problems']} problems", rows, note
    )


def _note(things: str, counts: dict[str, int]) -> str:
    notes = [f" {count} {things} {what}." for what, count in counts.items() if count]
    return "In brackets: 95% bootstrap intervals over problems." + "".join(notes)
