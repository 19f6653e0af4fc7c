"""Training that has gone wrong says so, and takes nothing of the user's with it."""

from contextlib import suppress

import pytest
import torch

from prm import InputError, PRMError
from prm.errors import Diverged
from prm.policies.base import SamplingConfig
from prm.records import Preference, Trace
from prm.tasks import arithmetic
from prm_train.config import DPOConfig, WarmStartConfig
from prm_train.data.steps import StepEncoder
from prm_train.engine.engine import Engine
from prm_train.engine.job import Job
from prm_train.preferences import PreferenceTuning
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.run import _checked
from prm_train.selfplay.setup import SelfPlaySetup
from prm_train.warm_start import WarmStart
from tests.train.plays import play
from tests.train.runs import train
from tests.train.test_resuming import before_update, interrupt, run  # noqa: F401

# ruff: noqa: F811


def break_after_the_last_update(monkeypatch, number, factor):
    update = Engine.update

    def faulty(engine, batch):
        row = update(engine, batch)
        for name, weight in engine.objective.named_parameters() if engine.updates_done == number else ():
            weight.data.mul_(factor if name.endswith("model.norm.weight") or "head" in name else 1)
        return row

    monkeypatch.setattr(Engine, "update", faulty)


@pytest.mark.parametrize("factor", [1e3, torch.inf])
def test_a_last_update_that_breaks_the_model_fails(tiny_folder, toy_traces, tmp_path, monkeypatch, factor):
    break_after_the_last_update(monkeypatch, 3, factor)
    tuning = WarmStart(tiny_folder, [], WarmStartConfig(max_steps=3, lr=1e-3), SamplingConfig())
    with pytest.raises(Diverged):
        tuning.train(arithmetic.generate(8, 0), Job("Warm", tmp_path / "policy"))
    with pytest.raises(Diverged):
        train(tiny_folder, toy_traces[:40], tmp_path / "prm", validation=0.3)
    assert not list(tmp_path.glob("*/model.safetensors"))


def test_self_play_whose_last_update_breaks_the_policy_fails(policy, make_prm, tmp_path, monkeypatch):
    break_after_the_last_update(monkeypatch, 2, 1e30)
    with pytest.raises(PRMError, match="diverged"):
        play(policy, make_prm(), arithmetic.generate(8, 0), tmp_path, updates=2)
    assert not list(tmp_path.glob("*policy"))


@pytest.mark.parametrize("name", ["out", "run[1]"])
def test_a_resumed_run_does_not_encode_again(run, tmp_path, monkeypatch, name):
    with before_update(monkeypatch, 4, interrupt), suppress(KeyboardInterrupt):
        run(tmp_path / name)
    monkeypatch.delattr(StepEncoder, "store")
    assert run(tmp_path / name).updates == 6


@pytest.mark.parametrize(("content", "cause"), [(None, "has been removed"), (b"half", "is damaged")])
def test_a_finished_folder_is_checked(run, tmp_path, content, cause):
    run(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    if content:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=f"model.safetensors {cause}"):
        run(tmp_path)


def test_an_empty_note_is_named(run, tmp_path, monkeypatch):
    with before_update(monkeypatch, 4, interrupt), suppress(KeyboardInterrupt):
        run(tmp_path)
    (tmp_path / "state" / "update-2" / "note.json").write_text("")
    with pytest.raises(PRMError, match=r"note\.json is missing or damaged"):
        run(tmp_path)


def test_overwrite_leaves_the_user_s_files(run, tmp_path):
    run(tmp_path)
    mine = [tmp_path / "notes.txt", tmp_path / "results" / "config.json", tmp_path / "state" / "notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert run(tmp_path, overwrite=True, max_steps=2).updates == 2
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_the_limit_on_truncation_holds_for_each_class(tiny_folder, tmp_path):
    short = [Trace(prompt=str(n), completions=["1"] * 4, labels=[True] * 4) for n in range(50)]
    late = Trace(prompt="1", completions=["1", "2 + " * 30], labels=[True, False])
    with pytest.raises(InputError, match=r"wrong labels \(100.0%\)"):
        train(tiny_folder, [*short, late], tmp_path, max_tokens=30)


def test_labels_after_the_first_error_are_counted(tiny_folder, tmp_path):
    traces = [
        Trace(prompt=str(n), completions=list("1234"), labels=[True, False, True, True]) for n in range(3)
    ]
    assert train(tiny_folder, traces, tmp_path, max_steps=1).labels_after_error == 6


@pytest.mark.parametrize(
    ("label", "value", "rollouts"), [(False, 0.25, [4, 4]), (True, 0, [4, 4]), (True, 0.03, None)]
)
def test_an_edited_label_is_not_overruled_by_its_value(tiny_folder, tmp_path, label, value, rollouts):
    edited = Trace(
        prompt="1", completions=["1", "2"], labels=[True, label], values=[1, value], rollouts=rollouts
    )
    with pytest.raises(InputError, match="`labels` and `values` conflict"):
        train(tiny_folder, [edited], tmp_path, loss="soft")


def test_equal_pairs_teach_nothing(tiny_folder, tmp_path):
    pairs = [Preference(prompt="1", chosen="2", rejected="2")]
    with pytest.raises(InputError, match="nothing to learn"):
        PreferenceTuning(tiny_folder, DPOConfig()).train(pairs, Job("DPO", tmp_path))


def test_sft_leaves_out_copies_of_its_validation_problems(tiny_folder, tmp_path):
    problems = arithmetic.generate(8, 0)
    tuning = WarmStart(tiny_folder, problems[:3], WarmStartConfig(max_steps=1), SamplingConfig())
    assert tuning.train(problems * 2, Job("Warm", tmp_path)).examples == 10


def test_self_play_leaves_trained_problems_out_of_its_validation(policy, tmp_path):
    problems, config = arithmetic.generate(8, 0), SelfPlayConfig(advantage="outcome")
    retyped = problems[0].model_copy(update={"prompt": problems[0].prompt.replace(" ", "")})
    plan = SelfPlaySetup(
        str(policy), problems[:6], config, SamplingConfig(), validation=[retyped, *problems[5:]]
    )
    assert _checked(plan, tmp_path).validation == problems[6:]
