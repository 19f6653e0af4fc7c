"""The page of an audit."""

from collections.abc import Sequence
from pathlib import Path

from prm.auditing.disputes import Dispute
from prm.auditing.summary import BANDS, SHOWN, AuditSummary
from prm_recipes.report.facts import field_facts
from prm_recipes.report.figures import FigureTable
from prm_recipes.report.page import write_report

_COUNTING = "The data's rows count from 1, and steps from 0."


def write_audit(path: Path, title: str, summary: AuditSummary, disputes: Sequence[Dispute]) -> None:
    facts = dict(field_facts(summary.model_dump(mode="json", exclude={"written"})))
    labelled = summary.labels["right"] + summary.labels["wrong"]
    verdict = [
        f"The PRM disputes {summary.disputed:,} of {labelled:,} labels.",
        "It cannot find a wrong label where it makes the same mistake, so there may be more.",
    ]
    tables = [_worst(disputes), _conflicts(summary), _spread(summary)]
    write_report(path, title, facts, {}, {}, verdict, [table for table in tables if table.rows[1:]])


def _spread(summary: AuditSummary) -> FigureTable:
    rows = [
        [f"{band.low:.1f} to {band.low + 1 / BANDS:.1f}"]
        + [f"{count:,}" for count in (band.values, band.scores_of_right, band.scores_of_wrong)]
        for band in summary.spread
    ]
    header = [
        "Range",
        "Steps by rollout value",
        "Steps labelled right, by score",
        "Steps labelled wrong, by score",
    ]
    note = (
        "Each cell counts the steps in that range. A step's value is the share of its rollouts that end "
        "right, and a low one may be luck. If the PRM agrees with the labels, right steps score high and "
        "wrong steps low."
    )
    return FigureTable("Spread of values and scores", [header, *rows], note)


def _worst(disputes: Sequence[Dispute]) -> FigureTable:
    has_ids = any(one.id is not None for one in disputes)
    rows = [
        [
            f"Row {one.row}",
            *["" if one.id is None else str(one.id)] * has_ids,
            str(one.step),
            "right" if one.label else "wrong",
            f"{one.score:.3f}",
            str(one.copies),
            one.text,
            *filter(None, [one.critique]),
        ]
        for one in disputes[:SHOWN]
    ]
    header = ["Where", *["Id"] * has_ids, "Step", "Labelled", "PRM's score", "Copies", "Text of the step"]
    header += ["Critique"] * any(one.critique for one in disputes)
    note = (
        f"{_COUNTING} A score runs from 0 (surely wrong) to 1 (surely right). Copies are the traces that "
        "have this label on this step."
    )
    return FigureTable("The most doubtful labels", [header, *rows], note)


def _conflicts(summary: AuditSummary) -> FigureTable:
    rows = [
        [one.prompt, str(one.step), one.text, str(one.row_labelled_right), str(one.row_labelled_wrong)]
        for one in summary.first_conflicts
    ]
    header = ["Problem", "Step", "Text of the step", "Right in row", "Wrong in row"]
    note = f"The same step, after the same text. These are the first {len(rows)} of {summary.conflicts:,}."
    return FigureTable("Steps labelled both ways", [header, *rows], f"{note} {_COUNTING}")
