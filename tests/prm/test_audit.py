import json
import random

import pytest

import prm
from prm import InputError, PRMError
from prm.auditing import run
from prm.auditing.opinions import by_reviewer, sound
from prm.labelling.evidence import Tally
from prm.policies.base import Completion
from prm.samples import Sample
from prm.tasks import arithmetic
from prm_cli.main import main
from tests.scorers import Checker

RIGHT, WRONG = ["7 + 5 = 12", "12 - 3 = 9", "#### 9"], ["7 + 5 = 12", "12 - 3 = 8", "#### 8"]


def row(name, steps, labels, **more):
    return {"id": name, "prompt": "7 + 5 - 3", "completions": steps, "labels": labels, **more}


ROWS = [
    row("fine", RIGHT, [True] * 3),
    row("lucky", WRONG, [True, True, True], values=[1, 0.25, 1], labelled_by="rollouts", note="<b>"),
    row("copy", WRONG, [True, True, None]),
    row("blamed", RIGHT, [False, None, None]),
]


def test_the_disputed_labels_and_the_summary():
    disputes, summary = prm.audit(Checker(), ROWS)
    # The step after the lucky one scores low too, but only because of that one.
    assert [(one.id, one.row, one.step, one.copies) for one in disputes] == [
        ("lucky", 2, 1, 2),
        ("copy", 3, 1, 2),
        ("blamed", 4, 0, 1),
    ]
    assert json.loads(disputes[0].line())["note"] == "<b>"
    assert (summary.duplicates, summary.conflicts, summary.labels) == (
        2,
        1,
        {"right": 8, "wrong": 1, "unlabelled": 3},
    )
    assert [band.values for band in summary.spread] == [0, 0, 1, 0, 0, 0, 0, 0, 0, 2]
    assert (summary.first_conflicts[0].row_labelled_right, summary.first_conflicts[0].row_labelled_wrong) == (
        1,
        4,
    )
    assert prm.audit(Checker(), ROWS).summary == summary
    picked = prm.audit(Checker(), ROWS, pick=5).disputes
    assert [(one.id, one.steps) for one in picked] == [("lucky", WRONG), ("blamed", RIGHT)]


def test_a_trained_prm_puts_planted_mistakes_first(trained_prm):
    rows = [json.loads(line) for line in trained_prm.with_name("labels.jsonl").read_text().splitlines()]
    planted = random.Random(0).sample([n for n, one in enumerate(rows) if all(one["labels"])], 10)
    for number in planted:
        rows[number]["labels"][0] = False
    worst = prm.audit(trained_prm, rows).disputes
    assert [one.doubt for one in worst] == sorted((one.doubt for one in worst), reverse=True)
    assert {(one.row - 1, one.step) for one in worst[:20]} >= {(number, 0) for number in planted}


def test_a_correction_reaches_every_copy_and_says_who_made_it():
    fix = {"id": "lucky", "step": 1, "correction": "wrong", "corrected_by": "model-labelled: the reviewer R"}
    traces, summary = prm.merge_corrections(ROWS, [fix, {"row": 4, "step": 0, "correction": None}])
    assert [one.labels for one in traces] == [
        [True] * 3,
        [True, False, True],
        [True, False, None],
        [False, None, None],
    ]
    assert (traces[1].values, traces[1]["note"], summary.changed_labels) == ([1, None, 1], "<b>", 2)
    assert traces[1].labelled_by == "model-labelled: rollouts; corrected by the reviewer R"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([{"row": 9, "step": 0, "correction": True}], "no such trace"),
        ([{"row": 1, "step": 3, "correction": True}], "no step 3"),
        ([{"row": 1, "step": 1, "text": "12 - 3 = 8", "correction": True}], "differs from that step's text"),
        ([{"row": 1, "id": "lucky", "step": 1, "correction": True}], "has the id"),
        ([{"row": 1, "step": 0, "correction": "perhaps"}], "row 1: correction"),
        ([{"step": 0, "correction": True}], "`row` or `id`"),
        ([{"row": 1, "step": 0}], "No line"),
        ([{"row": n, "step": 0, "correction": n == 1} for n in (1, 4)], "opposite ways"),
        ([{"id": "fine", "step": 0, "correction": True}], "several rows"),
    ],
)
def test_a_correction_that_does_not_fit_is_refused(lines, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prm.merge_corrections([*ROWS, ROWS[0]], lines, out=tmp_path / "out.jsonl")
    assert not list(tmp_path.iterdir())


def test_corrections_from_a_spreadsheet(tmp_path):
    (tmp_path / "fix.csv").write_bytes(
        "\ufeffRow,Step,Correction\r\n2,1,FALSE\r\n4,0, right \r\n1,2,\r\n".encode()
    )
    traces, summary = prm.merge_corrections(ROWS, tmp_path / "fix.csv")
    assert (summary.corrections, traces[1].labels[1], traces[3].labels[0]) == (2, False, True)


def tally(right, outcome="wrong"):
    return Tally(
        [Sample(None, Completion("", "stop"), "correct" if n < right else outcome) for n in range(32)]
    )


def test_rollouts_decide_only_where_they_can():
    pairs = [(16, 3), (16, 20), (16, 12), (2, 0), (2, 3), (0, 0)]
    assert [sound(tally(a), tally(b)) for a, b in pairs] == [False, True, None, None, None, None]
    assert sound(tally(16), tally(0, "cut_off")) is None


def test_a_reviewer_decides_only_the_step_that_it_reached():
    class Says:
        def first_errors(self, traces):
            return [(error, 0) for error in (0, 1, 2, None, "unknown")]

    assert by_reviewer(Says(), [(None, 1)] * 5) == [None, False, True, True, None]


def lucky_rows():
    """Each has a wrong first step that is labelled right."""
    return [
        {"prompt": one.prompt, "answer": one.answer, "labels": [True, None],
         "completions": [f"{arithmetic.solve(one.prompt)[0].rpartition(' ')[0]} {wrong}", "#### 0"]}
        for one in arithmetic.generate(8, 0)
        for wrong in (0, 18, 19)
    ]  # fmt: skip


def test_more_rollouts_go_on_after_a_stop(policy, tmp_path, monkeypatch):
    given = {"pick": 24, "policy": policy, "max_new_tokens": 48, "rollouts": 16}
    whole = prm.audit(Checker(), lucky_rows(), **given)
    assert (
        whole.summary.opinions["changed"] > 0
        and sum(whole.summary.opinions.values()) == len(whole.disputes) > 16
    )
    calls, real = [], run.by_rollouts

    def failing_once(solver, cases, *more):
        calls.append(len(cases))
        if len(calls) == 2:
            raise PRMError("The server has gone.")
        return real(solver, cases, *more)

    monkeypatch.setattr(run, "by_rollouts", failing_once)
    with pytest.raises(PRMError, match="has gone"):
        prm.audit(Checker(), lucky_rows(), out=tmp_path / "out.jsonl", **given)
    resumed = prm.audit(Checker(), lucky_rows(), out=tmp_path / "out.jsonl", **given)
    assert calls == [16, *[len(whole.disputes) - 16] * 2] and resumed.disputes[:16] == whole.disputes[:16]
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]


def test_a_round_on_the_command_line(make_prm, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row("<script>", ["<i>7", "8"], [label, None]) for label in (True, False)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    words = ["audit", "--model", str(make_prm()), "--data", "data.jsonl"]
    assert main([*words, "--report", "report.html"]) == 0
    (line,) = map(json.loads, capsys.readouterr().out.splitlines())
    assert (line["id"], line["step"]) == ("<script>", 0)
    page = (tmp_path / "report.html").read_text()
    assert all(word in page for word in ("Spread", "repeat an", "both ways", "doubtful", "&lt;i&gt;7"))
    assert "<script>" not in page
    (tmp_path / "fix.jsonl").write_text(json.dumps(line | {"correction": not line["label"]}))
    assert main(["audit", "--merge", "fix.jsonl", "--data", "data.jsonl", "--out", "fixed.jsonl"]) == 0
    capsys.readouterr()
    assert main([*words[:-1], "fixed.jsonl", "--out", "again.jsonl", "--json"]) == 0
    assert [json.loads(capsys.readouterr().out)[key] for key in ("disputed",)] == [0]
    for more, message in ((["--policy", "p"], "--pick N"), (["--rollouts", "4"], "no effect")):
        assert main([*words, *more]) == 2 and message in capsys.readouterr().err
