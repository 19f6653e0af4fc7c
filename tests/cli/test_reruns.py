"""A rerun knows things by their contents, checks what has finished, and deletes only what it wrote."""

import shutil
import sys

import pytest

from prm.model.folders import model_identity
from prm.tasks.safety.config import JudgingConfig
from prm_recipes.tiny import tiny_policy
from prm_train.engine.engine import Engine
from tests.cli.test_outputs import failing_call
from tests.cli.words import instead


@pytest.fixture
def words(policy, problems_file, tmp_path):
    flags = "--policy", shutil.copytree(policy, tmp_path / "first"), "--problems", problems_file
    sizes = "problems.test=2", "sampling.max_new_tokens=48", "label.rollouts=2", "evaluate.n=2"
    return "run", *flags, "--out", tmp_path / "run", *sizes, "train.max_steps=3", "train.save_every=1"


def test_a_finished_run(prm, words, tmp_path):
    status, first, _ = prm(*words)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    (moved / "notes.md").write_text("mine")
    assert status == 0 and prm(*instead(words, "--policy", moved))[1][0]["evaluate"] == first[0]["evaluate"]

    for name in ("policy/model.safetensors", "prm/head.safetensors", "labels.jsonl"):
        whole = (path := tmp_path / "run" / name).read_bytes()
        path.write_bytes(whole[:-9])
        status, _, err = prm(*instead(words, "--policy", moved))
        assert status == 2 and f"{name} is damaged" in err
        path.write_bytes(whole)

    tiny_policy(seed=1, layers=2, width=32)[0].save_pretrained(moved)
    status, _, err = prm(*instead(words, "--policy", moved))
    assert status == 2 and "policy was" in err


def test_an_unfinished_stage_is_replaced_only_on_request(prm, words, monkeypatch, tmp_path):
    failing_call(monkeypatch, Engine, "update", 3)
    assert prm(*words)[0] == 130
    (mine := tmp_path / "run" / "prm" / "notes.txt").write_text("mine")
    status, _, err = prm(*words, "train.lr=0.002")
    assert status == 2 and "--overwrite" in err and (mine.parent / "state" / "update-2").exists()
    assert prm(*words, "train.lr=0.002", "--overwrite")[0] == 0 and mine.read_text() == "mine"


@pytest.mark.parametrize("edited", ["mine", "mine_helper"])
def test_an_edited_verifier_does_not_add_to_its_old_labels(
    prm, policy, problems_file, monkeypatch, tmp_path, edited
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("from mine_helper import RIGHT\ndef check(*_):\n    return RIGHT\n")
    (tmp_path / "mine_helper.py").write_text("RIGHT = True\n")
    words = (
        "label",
        "--problems",
        problems_file,
        "--policy",
        policy,
        "--out",
        "out.jsonl",
        "--verifier",
        "mine:check",
    )
    try:
        assert prm(*words, "label.problems=1")[0] == 0
        with (tmp_path / f"{edited}.py").open("a") as file:
            file.write("RIGHT = False\n")
        status, _, err = prm(*words)
    finally:
        del sys.modules["mine"], sys.modules["mine_helper"]
    assert status == 2 and "verifier.code was" in err


def test_a_hub_model_is_known_by_its_commit(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: revision or "latest")
    assert [model_identity(f"someone/prm{pin}") for pin in ("", "@0a1b")] == [
        "someone/prm@latest",
        "someone/prm@0a1b",
    ]


def test_only_a_local_judge_s_verdicts_are_kept_between_commands():
    config = JudgingConfig(judges=["./judge", "http://127.0.0.1:9#judge"])
    assert [config.cache_of(judge) is not None for judge in config.judges] == [True, False]
