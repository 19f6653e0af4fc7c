import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from prm import InputError, Item, PRMError, Scorer
from prm.data import arithmetic
from prm.data.files import write_records
from prm.data.records import Trace
from prm.evaluation.steps import evaluate_steps
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm_train.config import TrainConfig, WarmStartConfig
from prm_train.fit import Job
from prm_train.objectives.steps import StepObjective
from prm_train.reward_model import split_by_problem, step_targets, train_prm
from prm_train.warm_start import warm_start

LIKELIHOOD = {"kind": "likelihood"}


def train(model, traces, out, **settings):
    config = TrainConfig(**{"lr": 1e-3, "max_steps": 3, "batch_size": 8, "validation": 0, **settings})
    return train_prm(model, traces, config, Job("Train", out))


def weights(folder):
    return {k: v for path in folder.rglob("*.safetensors") for k, v in load_file(path).items()}


def test_the_threshold_is_carried_to_wordier_solutions(tiny_folder, toy_traces, tmp_path):
    wordy = [t.model_copy(update={"completions": [f"{s} {s}" for s in t.completions]}) for t in toy_traces]
    write_records(tmp_path / "wordy.jsonl", wordy)
    passed = []
    for name, carry_to in (("plain", None), ("carried", str(tmp_path / "wordy.jsonl"))):
        settings = {"head": {"kind": "likelihood"}, "lr": 1e-2, "max_steps": 60, "validation": 0.3}
        summary = train(tiny_folder, toy_traces, tmp_path / name, carry_to=carry_to, **settings)
        results = Scorer.load(tmp_path / name).score(list(map(Item.of, wordy[::2]))).require()
        passed.append(sum(result.first_error is None for result in results) / len(results))
    assert passed[0] + 0.3 < passed[1] == pytest.approx(summary.validation.clean_accuracy, abs=0.05)


@pytest.mark.parametrize("head", ["linear", "likelihood"])
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_it_learns_a_toy_rule(tiny_folder, toy_traces, tmp_path, head, lora):
    head = {"kind": head, "logprob": "mean"}
    settings = {"head": head, "lora": lora, "lr": 3e-3, "max_steps": 200, "validation": 0.2}
    summary = train(tiny_folder, toy_traces[:90], tmp_path, **settings)

    scorer = Scorer.load(tmp_path)
    results = scorer.score(list(map(Item.of, toy_traces[90:]))).results
    assert evaluate_steps(toy_traces[90:], results).f1 > 0.9
    assert scorer.spec.threshold == summary.threshold != 0.5
    assert summary.computed_tokens < summary.tokens
    base, saved = load_file(tiny_folder / "model.safetensors"), load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(saved[name], base[name]) for name in base) == bool(lora)
    assert (tmp_path / "adapter").is_dir() == bool(lora)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 200


@pytest.mark.parametrize(
    ("model", "launch"),
    [
        ({"head": LIKELIHOOD}, {"micro_batch_tokens": 1}),
        ({"head": LIKELIHOOD}, {"micro_batch_tokens": 60, "zero": 1}),
        ({}, {"micro_batch_tokens": 60, "zero": 2, "nproc": 2}),
        ({"head": LIKELIHOOD}, {"micro_batch_tokens": 60, "zero": 3, "nproc": 2}),
        ({"head": LIKELIHOOD, "lora": {"rank": 4}}, {"zero": 3, "nproc": 2}),
    ],
    ids=str,
)
def test_the_update_does_not_depend_on_how_a_batch_is_divided(
    tiny_folder, toy_traces, tmp_path, model, launch
):
    traces = toy_traces[:9]  # the second batch is one trace, which leaves a rank with nothing
    train(tiny_folder, traces, tmp_path / "plain", **model)
    train(tiny_folder, traces, tmp_path / "divided", **model, **launch)
    torch.testing.assert_close(weights(tmp_path / "divided"), weights(tmp_path / "plain"), atol=1e-4, rtol=0)
    losses = [
        [json.loads(line)["loss"] for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
        for name in ("plain", "divided")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_retraining_continues_head_and_adapter(tiny_folder, toy_traces, tmp_path):
    train(tiny_folder, toy_traces, tmp_path / "first", head=LIKELIHOOD, lora={"rank": 4})
    train(tmp_path / "first", toy_traces, tmp_path / "second", lr=1e-5)
    first, second = weights(tmp_path / "first"), weights(tmp_path / "second")
    moved = {name: (second[name] - first[name]).abs().max() for name in first}
    assert max(moved.values()) < 1e-4
    assert all(change > 0 for name, change in moved.items() if "lora_B" in name)
    with pytest.raises(InputError, match=r"train\.head"):
        train(tmp_path / "first", toy_traces, tmp_path / "third", head={"kind": "linear"})
    with pytest.raises(InputError, match="has rank 4"):
        train(tmp_path / "first", toy_traces, tmp_path / "third", lora={"rank": 8})


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_training_releases_its_model(tiny_folder, toy_traces, tmp_path, monkeypatch, zero):
    seen, totals = weakref.WeakSet(), StepObjective.totals

    def watch(objective, batch):
        seen.add(objective)
        return totals(objective, batch)

    monkeypatch.setattr(StepObjective, "totals", watch)
    assert train(tiny_folder, toy_traces, tmp_path, zero=zero).updates == 3
    assert not seen


def test_the_first_limit_ends_training(tiny_folder, toy_traces, tmp_path):
    assert train(tiny_folder, toy_traces[:9], tmp_path, max_steps=100, epochs=2).updates == 4


def test_soft_labels_are_learned_as_they_are(tiny_folder, tmp_path):
    trace = Trace(prompt="1", completions=["2"], labels=[True], values=[0.25])
    train(tiny_folder, [trace], tmp_path, labels="soft", lr=3e-3, max_steps=80)
    assert Scorer.load(tmp_path).score([{"prompt": "1", "steps": ["2"]}])[0].reward == pytest.approx(
        0.25, abs=0.02
    )


def test_targets_stop_at_the_first_error():
    trace = Trace(
        prompt="p", completions=list("abcd"), labels=[True, None, False, True], values=[0.5, None, 0, 1]
    )
    assert step_targets(trace, soft=False) == [1, None, 0]
    assert step_targets(trace, soft=True) == [0.5, None, 0]


def test_truncation_drops_whole_steps_and_says_so(tiny_folder, tmp_path):
    trace = Trace(prompt="1", completions=["1 + " * 50] * 4, labels=[True] * 4)
    summary = train(tiny_folder, [trace], tmp_path, max_steps=1)
    assert (summary.labelled_steps, summary.truncated_labels) == (2, 2)


def test_a_problem_stays_on_its_side_of_the_split(toy_traces):
    training, validation = split_by_problem(toy_traces, 0.3)
    assert 20 < len(validation) < 60
    assert not {trace.prompt for trace in training} & {trace.prompt for trace in validation}
    assert all(trace in validation for trace in split_by_problem(toy_traces[50:], 0.3)[1])


def test_a_loss_that_is_not_finite_stops_the_run_with_no_checkpoint(make_prm, toy_traces, tmp_path):
    broken = make_prm()
    save_file({"weight": torch.full((32,), torch.nan), "bias": torch.zeros(1)}, broken / "head.safetensors")
    with pytest.raises(PRMError, match="loss is nan at update 1"):
        train(broken, toy_traces, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_rank_s_error_reaches_the_caller(tiny_folder, tmp_path):
    with pytest.raises(InputError, match="no labelled step"):
        train(tiny_folder, [Trace(prompt="1", completions=["2"], labels=[None])], tmp_path, nproc=2)


def test_metrics_reach_wandb(tiny_folder, toy_traces, tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    train_prm(tiny_folder, toy_traces, TrainConfig(max_steps=2), Job("Train", tmp_path / "out", 0, "project"))
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"computed_tokens" in record.read_bytes()


@pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["full", "lora"])
def test_a_warm_start_teaches_solutions_and_writes_an_ordinary_folder(tiny_folder, tmp_path, lora):
    (problem,) = problems = arithmetic.generate(1, seed=0)
    config = WarmStartConfig(lr=1e-2, max_steps=200, lora=lora)
    sampling = SamplingConfig(max_new_tokens=40)
    warm_start(tiny_folder, problems, [], config, sampling, Job("Warm", tmp_path))
    ((completion,),) = LocalPolicy.load(tmp_path, sampling).generate([Request(problem.prompt, greedy=True)])
    assert (completion.text, completion.finish_reason) == (problem.solution, "stop")


def test_a_warm_start_stops_at_its_target(tiny_folder, tmp_path):
    problems = arithmetic.generate(1, seed=0)
    config = WarmStartConfig(lr=1e-2, max_steps=500, target_accuracy=0.5, check_every=10)
    sampling = SamplingConfig(max_new_tokens=40)
    summary = warm_start(tiny_folder, problems, problems * 64, config, sampling, Job("Warm", tmp_path))
    assert summary.updates < 200
    assert 0.5 <= summary.validation_accuracy < 0.8
