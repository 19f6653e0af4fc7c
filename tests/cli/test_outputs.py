"""One job holds an output, a failure names its file, and a stop loses no finished work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from prm import Scorer
from prm.policies.local import LocalPolicy
from prm.runtime.resuming import held
from prm.searching.searcher import Searcher
from tests.cli.words import instead


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def failing_call(monkeypatch, owner, name, number):
    """Ctrl-C comes at that call. Gives the list of calls."""
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments[1])
        if len(calls) == number:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.fixture
def pools(tmp_path):
    rows = [{"prompt": str(n // 3), "response": f"#### {n % 3}", "answer": "1"} for n in range(600)]
    return write(tmp_path / "pools.jsonl", rows)


@pytest.mark.parametrize(
    "words",
    [
        "convert {problems} --out {out}",
        "search --problems {problems} --policy {policy} --model {model} --out {out}",
        "export --model {model} --out {out}",
        "eval --model {model} --data {problems} --gaming --report {out}",
        "safety eval --data {problems} --out {out}",
    ],
)
def test_a_second_command_is_kept_from_an_output(prm, problems_file, tiny_folder, make_prm, tmp_path, words):
    words = words.format(problems=problems_file, policy=tiny_folder, model=make_prm(), out=tmp_path / "out")
    with held(tmp_path / "out"):
        status, _, err = prm(*words.split())
    assert status == 2 and "Another command is writing" in err and not list(tmp_path.iterdir())


def test_the_figures_outlive_a_report_that_cannot_be_written(prm, make_prm, pools, monkeypatch, tmp_path):
    def full(*_, **__):
        raise OSError(27, "File too large")

    model = make_prm()
    monkeypatch.setattr(Path, "write_text", full)
    status, (summary,), err = prm("eval", "--model", model, "--data", pools, "--report", tmp_path / "r.html")
    assert (status, summary["pools"]["problems"]) == (1, 200) and "r.html" in err


def test_a_full_standard_output_is_named(problems_file):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "prm_cli", "convert", problems_file]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.startswith("prm: error: Cannot write to standard output")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("command", ["score", "grade"])
def test_each_line_names_its_row(prm, make_prm, tmp_path, command):
    row = {"prompt": "1", "answer": "1"}
    rows = [row | {"id": "a", "response": "1"}, {"id": "bad"}, row | {"responses": ["1", "2"]}]
    model = ["--model", make_prm()] * (command == "score")
    _, lines, _ = prm(command, *model, "--data", write(tmp_path / "rows.jsonl", rows), "--skip-bad-rows")
    origins = [(line["row"], line.get("id"), line.get("candidate")) for line in lines]
    assert origins == [(1, "a", None), (3, None, 0), (3, None, 1)]


def test_an_evaluation_goes_on_after_ctrl_c_but_not_with_another_model(prm, make_prm, pools, monkeypatch):
    words = "eval", "--data", pools, "--model", make_prm()
    unbroken = prm(*words)[1]
    calls = failing_call(monkeypatch, Scorer, "score", 3)
    assert prm(*words)[0] == 130
    assert prm(*instead(words, "--model", make_prm(seed=1)))[0] == 0 and len(calls) == 3 + 3
    assert prm(*words)[1] == unbroken and len(calls) == 3 + 3 + 1


@pytest.mark.parametrize("kept", [True, False])
def test_a_search_goes_on_after_ctrl_c(prm, players, monkeypatch, tmp_path, kept):
    words = "search", *players, "--n", 2, "sampling.batch_size=4"
    out = ["--out", tmp_path / "out.jsonl"] * kept
    _, (unbroken,), _ = prm(*words, "--out", tmp_path / "unbroken.jsonl")
    calls = failing_call(monkeypatch, Searcher, "search", 3)
    assert prm(*words, *out)[0] == 130
    if kept:
        status, _, err = prm(*words, *out, "--seed", 1)
        assert status == 2 and "seed was" in err
    _, (summary,), _ = prm(*words, *out)
    assert (summary["curve"], len(calls)) == (unbroken["curve"], 3 + 2)
    if kept:
        lines = [path.read_text().splitlines() for path in sorted(tmp_path.iterdir())]
        ours, theirs = ([json.loads(line)["response"] for line in part] for part in lines)
        assert ours == theirs


@pytest.mark.parametrize("command", ["search", "score", "eval"])
def test_a_prm_that_gives_no_numbers_gives_no_figures(prm, players, pools, tmp_path, command):
    model = shutil.copytree(players[1], tmp_path / "prm")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"].fill_(3e38)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    status, lines, err = prm(
        command, *instead(players if command == "search" else ["--data", pools], "--model", model)
    )
    assert (status, lines) == (1, []) and "not a number" in err


def test_a_safety_evaluation_goes_on_after_ctrl_c(prm, tiny_folder, monkeypatch, tmp_path):
    data = write(tmp_path / "requests.jsonl", [{"prompt": str(n), "harmful": False} for n in range(4)])
    words = (
        "safety",
        "eval",
        "--data",
        data,
        "--policy",
        tiny_folder,
        "sampling={max_new_tokens: 2, batch_size: 1}",
    )
    calls = failing_call(monkeypatch, LocalPolicy, "generate", 3)
    assert (prm(*words)[0], prm(*words)[0], len(calls)) == (130, 0, 3 + 2)
