"""The quickstart at a small size, run once as a user would. Its figures are the benchmark's business."""

import html
import ipaddress
import json
import re
import shutil
import subprocess
import sys
from statistics import fmean
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from prm import Scorer
from prm.io.readers import Reader
from prm.policies.base import Request
from prm.policies.local import LocalPolicy
from prm.settings import derive_seed
from prm.tasks.math import verify
from prm_recipes.problems import load_splits
from prm_recipes.recipe_files import load_recipe, parse_overrides

SMALL = [
    "problems={source: arithmetic, train: 200, test: 12}",
    "warm_start={max_steps: 70, lr: 0.003}",
    "label.problems=24",
    "train.max_steps=5",
    "selfplay.updates=2",
    "selfplay.label.problems=8",
    "selfplay.label.held_out=8",
    "selfplay.retrain_updates=20",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quickstart")
    home, calls = folder / "home", folder / "calls.txt"
    home.mkdir()
    command = [sys.executable, "-m", "prm_cli", "quickstart", "--json", *SMALL]
    # With no PATH there is no compiler.
    environment = {"HOME": str(home), "PATH": "", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
    if strace := shutil.which("strace"):
        command = [
            strace,
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=connect,sendto,sendmmsg",
            "-o",
            calls,
            *command,
        ]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    out = folder / "runs" / "quickstart"
    return SimpleNamespace(out=out, home=home, calls=calls, summary=json.loads(done.stdout), log=done.stderr)


def test_every_stage_shows_a_bar_and_leaves_its_output(run):
    for title in ("Warm start", "Label", "Train PRM", "Score", "Serve", "Self-play 2/2", "Retrain PRM"):
        assert re.search(rf"^{title} .* (\d+)/\1 ", run.log, re.MULTILINE), title
    assert json.loads((run.out / "summary.json").read_text()) == run.summary
    assert len(list(Reader(run.out / "labels.jsonl").traces())) == run.summary["label"]["traces"]
    charts = re.findall(r"<figcaption>([^:<]*)", (run.out / "report.html").read_text())
    assert charts == [
        "Best of N",
        "Calibration",
        "Warm start",
        "Train PRM",
        *["Self-play"] * 5,
        *["Correct samples alone"] * 5,
    ]


def test_the_figures_are_those_of_the_saved_policies_and_the_report_opens_with_a_verdict(run):
    recipe = load_recipe("quickstart", parse_overrides(SMALL))
    test, play = load_splits(recipe).test, run.summary["selfplay"]
    reported = {
        "policy": run.summary["evaluate"]["best_of_n"],
        "selfplay/policy": play["best_of_n"],
        "baseline/policy": play["baseline"],
    }
    for name, figures in reported.items():
        policy = LocalPolicy.load(run.out / name, recipe.sampling)
        seeds = [derive_seed(derive_seed(0, "evaluate"), number) for number in range(len(test))]
        groups = policy.generate(
            [Request(one.prompt, n=8, seed=seed) for one, seed in zip(test, seeds, strict=True)]
        )
        right = [
            [c.finish_reason == "stop" and verify(one, c.text) == "correct" for c in group]
            for one, group in zip(test, groups, strict=True)
        ]
        assert figures["one_sample"] == pytest.approx(fmean(map(fmean, right)))
        if name != "baseline/policy":
            assert figures["oracle"] == pytest.approx(fmean(map(any, right)))
    page = html.unescape((run.out / "report.html").read_text())
    assert page.index(run.summary["verdict"][0]) < page.index("<table>") < page.index("Correct samples alone")


def test_self_play_changes_the_policy_and_swaps_in_each_prm_that_is_no_worse(run):
    rounds = run.summary["selfplay"]["rounds"]
    for number, played in enumerate(rounds, 1):
        version, found = (
            Scorer.load(run.out / "selfplay" / f"prm-{number}").model_version,
            played["comparison"],
        )
        assert played["model_version"] == (version if found["new"] >= found["old"] else None)
    served = [json.loads(line)["model_version"] for line in (run.out / "selfplay" / "metrics.jsonl").open()]
    first = Scorer.load(run.out / "prm").model_version
    assert served == [first] * 2 + [rounds[0]["model_version"] or first] * 2
    assert [played["updates"] for played in rounds] == [2, 2]
    before, after = (AutoModelForCausalLM.from_pretrained(run.out / p) for p in ("policy", "selfplay/policy"))
    assert not before.lm_head.weight.equal(after.lm_head.weight)


def test_no_file_is_left_at_home(run):
    assert [path for path in run.home.rglob("*") if path.is_file()] == []


def test_only_loopback_is_contacted(strace, run):
    calls = run.calls.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', calls))
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert "htons(53)" not in calls


def test_a_rerun_does_only_what_is_missing_and_gets_the_same(run, prm, tmp_path):
    out = shutil.copytree(run.out, tmp_path / "run")
    record = json.loads((out / "run.json").read_text())
    for stage in ("train", "evaluate", "selfplay", "evaluate_selfplay"):
        del record["stages"][stage]["summary"]
    (out / "run.json").write_text(json.dumps(record))
    played = (out / "selfplay" / "policy" / "model.safetensors").stat().st_mtime_ns
    written = (out / "labels.jsonl").stat().st_mtime_ns

    status, (summary,), _ = prm("quickstart", "--out", out, *SMALL)
    assert status == 0 and (out / "labels.jsonl").stat().st_mtime_ns == written
    # Self-play had finished, though the run had not yet noted that.
    assert (out / "selfplay" / "policy" / "model.safetensors").stat().st_mtime_ns == played
    assert summary["train"]["final_loss"] == run.summary["train"]["final_loss"]
    assert summary["evaluate"]["samples"] == run.summary["evaluate"]["samples"]


def test_a_rerun_with_other_settings_is_refused(run, prm):
    status, _, err = prm("quickstart", "--out", run.out, *SMALL, "label.rollouts=5")
    assert status == 2 and "label.rollouts was 4 and is now 5" in err


def test_a_rerun_removes_nothing_that_it_did_not_start(run, prm, tmp_path):
    out = shutil.copytree(run.out, tmp_path / "run")
    record = json.loads((out / "run.json").read_text())
    del record["stages"]["selfplay"]
    (out / "run.json").write_text(json.dumps(record))
    status, _, err = prm("quickstart", "--out", out, *SMALL)
    assert status == 2 and "is in the way" in err
    assert (out / "selfplay" / "policy" / "model.safetensors").exists()


def test_a_budget_stops_a_run_and_a_higher_one_lets_it_go_on(run, prm, tmp_path):
    out = shutil.copytree(
        run.out, tmp_path / "run", ignore=shutil.ignore_patterns("labels*", "prm", "selfplay", "baseline")
    )
    record = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(
        json.dumps(record | {"stages": {"warm_start": record["stages"]["warm_start"]}})
    )
    status, _, err = prm("quickstart", "--out", out, *SMALL, "selfplay=null", "label.budget=1000")
    assert status == 1 and "The budget is spent" in err
    _, (summary,), _ = prm("quickstart", "--out", out, *SMALL, "selfplay=null")
    assert summary["label"]["samples"] == run.summary["label"]["samples"]
