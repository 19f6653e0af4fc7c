"""The page of an audit."""

from collections.abc import Sequence
from pathlib import Path

from prm.auditing.disputes import Dispute
from prm.auditing.summary import BANDS, SHOWN, AuditSummary
from prm_recipes.report.facts import in_words
from prm_recipes.report.figures import FigureTable
from prm_recipes.report.page import write_report


def write_audit(path: Path, title: str, summary: AuditSummary, disputes: Sequence[Dispute]) -> None:
    facts = {
        "Traces": f"{summary.traces:,}, of which {summary.unscored:,} could not be scored",
        "Labels": in_words(summary.labels),
        "Duplicates": f"{summary.duplicates:,} traces repeat an earlier one",
        "Conflicts": f"{summary.conflicts:,} steps are labelled both ways after the same text",
    } | ({"Second opinions": in_words(summary.opinions)} if summary.opinions else {})
    labelled = summary.labels["right"] + summary.labels["wrong"]
    verdict = [
        f"The PRM disputes {summary.disputed:,} of {labelled:,} labels.",
        "Where it is wrong in the same way as the labels, it cannot tell.",
    ]
    tables = [_spread(summary), _worst(disputes), _conflicts(summary)]
    write_report(path, title, facts, {}, {}, verdict, [table for table in tables if table.rows[1:]])


def _spread(summary: AuditSummary) -> FigureTable:
    rows = [
        [f"{band.low:.1f} to {band.low + 1 / BANDS:.1f}"]
        + [f"{count:,}" for count in (band.values, band.scores_of_right, band.scores_of_wrong)]
        for band in summary.spread
    ]
    header = ["Range", "Values", "Scores of steps labelled right", "Scores of steps labelled wrong"]
    note = "Numbers of steps. A value is the share of rollouts that end right, and a low one may be luck."
    return FigureTable("Spread", [header, *rows], note)


def _worst(disputes: Sequence[Dispute]) -> FigureTable:
    rows = [
        [
            str(one.row),
            "" if one.id is None else str(one.id),
            str(one.step),
            "right" if one.label else "wrong",
            f"{one.score:.3f}",
            str(one.copies),
            one.text,
            *filter(None, [one.critique]),
        ]
        for one in disputes[:SHOWN]
    ]
    header = ["Row", "Id", "Step", "Label", "Score", "Copies", "Text"]
    header += ["Critique"] * any(one.critique for one in disputes)
    return FigureTable("Worst cases", [header, *rows], "Rows count from 1, and steps from 0.")


def _conflicts(summary: AuditSummary) -> FigureTable:
    rows = [
        [str(one.row_labelled_right), str(one.row_labelled_wrong), str(one.step), one.prompt, one.text]
        for one in summary.first_conflicts
    ]
    header = ["Right in row", "Wrong in row", "Step", "Problem", "Text"]
    return FigureTable("Conflicts", [header, *rows], f"The first {len(rows)} of {summary.conflicts:,}.")
