import json
import re

import pytest

from prm_cli.main import main
from tests.cli.words import instead


@pytest.fixture
def words(players):
    return "search", *players


@pytest.mark.parametrize("method", ["best_of_n", "vote", "beam", "adaptive"])
def test_the_chosen_traces_can_be_graded_and_scored_again(prm, words, tmp_path, method):
    out = tmp_path / "new" / "chosen.jsonl"
    _, (summary,), _ = prm(*words, "--method", method, "--n", 4, "--out", out)
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert summary["generated_tokens"] == sum(row["generated_tokens"] for row in rows) > 0
    verdicts = [row["verdict"] for row in prm("grade", "--data", out)[1]]
    assert (
        verdicts == [row["outcome"] for row in rows] and summary["accuracy"] == verdicts.count("correct") / 8
    )
    again = prm("score", "--model", words[2], "--data", out)[1]
    assert [row["reward"] for row in again] == pytest.approx([row["reward"] for row in rows], abs=1e-5)
    status, _, err = prm(*words, "--out", out)
    assert status == 2 and "already exists" in err


def test_problems_need_no_answers(words, tmp_path, capsys):
    (path := tmp_path / "questions.csv").write_text("task,key\n1 + 2 + 3,\n")
    flags = "--problems", path, "--column", "prompt=task", "--column", "answer=key"
    assert main([*map(str, instead(words, *flags))]) == 0
    assert "no answers" in capsys.readouterr().out


def test_methods_are_compared_on_one_chart(prm, words, tmp_path):
    methods, page = ["rebase", "adaptive", "majority"], tmp_path / "search.html"
    status, (summary,), _ = prm(*words, *(f"--method={one}" for one in methods), "--n", 4, "--report", page)
    assert status == 0 and [summary["method"], *summary["compared"]] == methods
    for method, curve in {"rebase": summary["curve"], **summary["compared"]}.items():
        (alone,) = prm(*words, "--method", method, "--n", 4, "search.curve=true")[1]
        assert curve == alone["curve"] and [point["n"] for point in curve] == [1, 2, 4]
    text = page.read_text()
    lines = [[pair.split(",") for pair in one.split()] for one in re.findall(r'points="(.*?)"', text)]
    assert "Accuracy against tokens" in text and "tokens for each problem</h2>" in text
    assert list(map(len, lines)) == [3] * 3 and all(float(a[0]) < float(c[0]) for a, _, c in lines)
