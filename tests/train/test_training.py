import json
import math
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from prm import InputError, Item, PRMError, Scorer
from prm.evaluation.steps import evaluate_steps
from prm.io.files import write_records
from prm.io.readers import Reader
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.records import Trace
from prm.tasks import arithmetic
from prm_kernels.hardware import has_onednn
from prm_recipes.tiny import tiny_tokenizer
from prm_train.config import EngineConfig, TrainConfig, WarmStartConfig
from prm_train.data.steps import step_targets
from prm_train.data.store import KEYS, problem_number
from prm_train.engine import onednn
from prm_train.engine.engine import lr_factor
from prm_train.engine.job import Job
from prm_train.models.validation import fit_temperature
from prm_train.objectives.pairs import pairs
from prm_train.objectives.steps import StepExample, StepObjective
from prm_train.reward_model import prm_training
from prm_train.warm_start import WarmStart
from tests.train.runs import LIKELIHOOD, metrics, train, weights


def test_the_threshold_is_carried_to_wordier_solutions(tiny_folder, toy_traces, tmp_path):
    wordy = [t.model_copy(update={"segments": [f"{s} {s}" for s in t.steps]}) for t in toy_traces]
    write_records(tmp_path / "wordy.jsonl", wordy)
    passed = []
    for name, carry_to in (("plain", None), ("carried", str(tmp_path / "wordy.jsonl"))):
        settings = {"head": {"kind": "likelihood"}, "lr": 1e-2, "max_steps": 60, "validation": 0.3}
        summary = train(tiny_folder, toy_traces, tmp_path / name, carry_to=carry_to, **settings)
        results = Scorer.load(tmp_path / name).score(list(map(Item.of, wordy[::2]))).require()
        passed.append(sum(result.first_error is None for result in results) / len(results))
    assert passed[0] + 0.3 < passed[1] == pytest.approx(summary.validation.clean_accuracy, abs=0.05)


@pytest.mark.parametrize(
    ("head", "lora"),
    [
        *((head, lora) for head in ("linear", "likelihood") for lora in (None, {"rank": 4})),
        ("mlp", None),
    ],
    ids=str,
)
def test_it_learns_a_toy_rule(tiny_folder, toy_traces, tmp_path, head, lora):
    head = {"kind": head, "logprob": "mean" if head == "likelihood" else "sum"}
    settings = {"head": head, "lora": lora, "lr": 3e-3, "max_steps": 200, "validation": 0.2, "batch_size": 16}
    summary = train(tiny_folder, toy_traces[:90], tmp_path, **settings)

    scorer = Scorer.load(tmp_path)
    results = scorer.score(list(map(Item.of, toy_traces[90:]))).results
    report = evaluate_steps(toy_traces[90:], results)
    assert report.best_f1 > 0.9 and report.f1 > 0.8  # the threshold comes from only 22 traces
    assert scorer.spec.threshold == summary.threshold != 0.5
    assert summary.computed_tokens < summary.tokens
    base, saved = load_file(tiny_folder / "model.safetensors"), load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(saved[name], base[name]) for name in base) == bool(lora)
    assert (tmp_path / "adapter").is_dir() == bool(lora)
    rows = metrics(tmp_path)
    assert [row["update"] for row in rows if "validation_loss" in row] == [50, 100, 150, 200]
    assert len(rows) == 200 and rows[-1]["accuracy"] > 0.9 and rows[-1]["validation_accuracy"] > 0.9


def test_the_pairwise_loss_learns_to_order_siblings(tiny_folder, toy_traces, tmp_path):
    summary = train(tiny_folder, toy_traces, tmp_path, loss="pairwise", lr=3e-3, max_steps=40, validation=0.3)
    assert summary.examples == (120 - summary.validation_traces) / 2
    assert metrics(tmp_path)[-1]["validation_accuracy"] == 1 and summary.validation_loss < 0.3


def test_the_head_alone(tiny_folder, toy_traces, tmp_path):
    train(tiny_folder, toy_traces, tmp_path, head_only=True, lr=0.05, max_steps=300)
    base, saved = load_file(tiny_folder / "model.safetensors"), weights(tmp_path)
    assert all(torch.equal(saved[name], base[name]) for name in base)
    assert (
        evaluate_steps(toy_traces, Scorer.load(tmp_path).score(list(map(Item.of, toy_traces))).results).auroc
        > 0.9
    )


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("loss", ["hard", "soft", "outcome", "pairwise", "weights", "balanced"])
def test_each_loss_against_its_formula(make_prm, tmp_path, loss):
    model = make_prm()
    traces = [
        Trace(prompt="1", completions=["2", "3"], labels=[True, True], values=[0.25, 1], rollouts=[4, 4]),
        Trace(
            prompt="1",
            completions=["2", "4", "5"],
            labels=[True, False, True],
            values=[0.25, 0, 1],
            rollouts=[4, 4, 4],
        ),
    ]
    (a, b), (_, c, d) = (r.scores for r in Scorer.load(model).score(list(map(Item.of, traces))))
    log = math.log
    expected = {
        "hard": -(2 * log(a) + log(b) + log(1 - c)) / 4,
        "soft": -(0.5 * log(a) + 1.5 * log(1 - a) + log(b) + log(1 - c)) / 4,
        "outcome": -(log(b) + log(1 - d)) / 2,
        "pairwise": -log(sigmoid(log(b / (1 - b)) - log(c / (1 - c)))),
        "weights": -(0.5 * log(a) + 5 * 1.5 * log(1 - a) + log(b) + 5 * log(1 - c)) / 4,
        "balanced": -(2 / 3 * (2 * log(a) + log(b)) + 2 * log(1 - c)) / 4,
    }[loss]
    settings = {
        "weights": {"loss": "soft", "class_weights": {"wrong": 5}},
        "balanced": {"class_weights": loss},
    }
    train(model, traces, tmp_path, **settings.get(loss, {"loss": loss}))
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_each_pair_of_siblings_counts_once():
    def example(*steps):
        return StepExample([(0,), *((step,) for step, _ in steps)], [target for _, target in steps], False)

    examples = [
        example((1, 1), (2, 1)),
        example((1, 1), (3, 0)),
        example((1, 1), (3, 0)),
        example((1, None), (4, 0)),
        example((5, 1), (6, 0)),
        example((7, None)),
    ]
    assert [pair.traces for pair in pairs(examples)] == [
        [[(0,), (1,), (2,)], [(0,), (1,), (3,)]],
        [[(0,), (1,), (2,)], [(0,), (1,), (4,)]],
    ]


def test_every_spelling_of_a_label_gives_the_same_loss(make_prm, tmp_path):
    model, losses = make_prm(), set()
    for number, labels in enumerate([[True, False], [1, 0], [1.0, 0.0], ["+", "-"]]):
        (tmp_path / "row").write_text(
            json.dumps({"prompt": "1", "completions": ["2", "3"], "labels": labels})
        )
        for loss in ("hard", "soft"):
            out = tmp_path / f"{loss}{number}"
            losses.add(
                train(model, Reader(tmp_path / "row").traces(), out, loss=loss, max_steps=1).final_loss
            )
    assert len(losses) == 1


@pytest.mark.skipif(not has_onednn(), reason="needs an x86 CPU with oneDNN")
@pytest.mark.parametrize("settings", [{"gradient_checkpointing": True}, {"lora": {"rank": 4}, "zero": 3}])
def test_products_through_onednn_train_the_same(small_model, toy_traces, tmp_path, monkeypatch, settings):
    for part in (small_model("qwen2", vocab_size=27), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    run, calls = partial(train, tmp_path / "model", toy_traces, head=LIKELIHOOD, **settings), []
    run(tmp_path / "plain")
    product = onednn.onednn_product
    monkeypatch.setattr(onednn, "mkl_is_held_back", lambda: True)
    monkeypatch.setattr(onednn, "LARGE", 1)
    monkeypatch.setattr(onednn, "onednn_product", lambda *args: calls.append(1) or product(*args))
    run(tmp_path / "routed")
    assert len(calls) > 100
    torch.testing.assert_close(weights(tmp_path / "routed"), weights(tmp_path / "plain"), atol=1e-4, rtol=0)


def test_the_schedules():
    def factors(schedule):
        return [lr_factor(EngineConfig(warmup=0.34, schedule=schedule), done, 6) for done in range(6)]

    assert factors("constant") == [0.5, 1, 1, 1, 1, 1]
    assert factors("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors("cosine") == pytest.approx([0.5, 1, 1, 0.868, 0.55, 0.232], abs=1e-3)


def test_the_best_checkpoint_is_kept(tiny_folder, toy_traces, tmp_path):
    noisy = [
        t.model_copy(update={"segments": ["1"], "labels": [i % 3 > 0]}) for i, t in enumerate(toy_traces[::2])
    ]
    settings = {"lr": 1e-2, "schedule": "constant", "warmup": 0, "validation": 0.3, "eval_every": 10}
    summary = train(tiny_folder, noisy, tmp_path / "best", max_steps=100, **settings)
    losses = {row["update"]: row["validation_loss"] for row in metrics(tmp_path / "best")[9::10]}
    assert summary.kept_update == min(losses, key=losses.get) < 100
    assert summary.validation_loss == min(losses.values())
    train(tiny_folder, noisy, tmp_path / "short", max_steps=summary.kept_update, keep="last", **settings)
    torch.testing.assert_close(weights(tmp_path / "best"), weights(tmp_path / "short"), atol=0, rtol=0)


def test_the_temperature_undoes_overconfidence():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, generator=generator)
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)
    assert fit_temperature(logits[:12], labels[:12]) is None


def test_the_stored_temperature_and_threshold_give_the_reported_figures(tiny_folder, toy_traces, tmp_path):
    summary = train(
        tiny_folder, toy_traces, tmp_path, head=LIKELIHOOD, max_steps=100, lr=1e-2, validation=0.5
    )
    held_out = [trace for trace in toy_traces if problem_number(trace.prompt) < KEYS // 2]
    scorer = Scorer.load(tmp_path)
    assert scorer.spec.temperature == summary.temperature != 1
    assert len(held_out) == summary.validation_traces
    results = scorer.score(list(map(Item.of, held_out))).results
    assert 0 < evaluate_steps(held_out, results).f1 == summary.validation.f1


def test_retraining_continues_head_and_adapter(tiny_folder, toy_traces, tmp_path):
    train(tiny_folder, toy_traces, tmp_path / "first", head=LIKELIHOOD, lora={"rank": 4})
    train(tmp_path / "first", toy_traces, tmp_path / "second", lr=1e-5)
    first, second = weights(tmp_path / "first"), weights(tmp_path / "second")
    moved = {name: (second[name] - first[name]).abs().max() for name in first}
    assert max(moved.values()) < 1e-4
    assert all(change > 0 for name, change in moved.items() if "lora_B" in name)
    with pytest.raises(InputError, match=r"train\.head"):
        train(tmp_path / "first", toy_traces, tmp_path / "third", head={"kind": "linear"})
    with pytest.raises(InputError, match=r"has rank 4.*set train\.lora\.rank=4"):
        train(tmp_path / "first", toy_traces, tmp_path / "third", lora={"alpha": 32})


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
    trace = Trace(prompt="1", completions=["2"], labels=[True], values=[0.25], rollouts=[4])
    train(tiny_folder, [trace], tmp_path, loss="soft", lr=3e-3, max_steps=80)
    assert Scorer.load(tmp_path).score([{"prompt": "1", "steps": ["2"]}])[0].reward == pytest.approx(
        0.25, abs=0.02
    )


@pytest.mark.parametrize(
    ("labels", "correct", "targets", "with_its_own"),
    [
        ([True, False, None, None], None, [1, 0, 0, 0], [1, 0, 0, 0]),
        ([True, False, None, None], False, [1, 0, 0, 0], [1, 0, 0, 0]),
        ([True, False, None, None], True, [1, 0, None, None], [1, 0, None, None]),
        ([False, None, True, None, False], False, [0, 0, 0, 0, 0], [0, None, 1, 0, 0]),
        ([None, None, False], False, [None, None, 0], [None, None, 0]),
    ],
)
def test_steps_after_an_error_are_wrong_unless_it_is_mended(labels, correct, targets, with_its_own):
    trace = Trace(prompt="p", completions=["a"] * len(labels), labels=labels, correct=correct)
    assert (step_targets(trace, "hard"), step_targets(trace, "hard", True)) == (targets, with_its_own)


def test_the_targets_of_each_loss():
    trace = Trace(
        prompt="p", completions=list("abcd"), labels=[True, None, False, True], values=[0.5, None, 0, 1]
    )
    assert step_targets(trace, "hard") == [1, None, 0, None]
    assert step_targets(trace, "soft") == [0.5, None, 0, None]
    assert step_targets(trace, "hard", after_error=True) == [1, None, 0, 1]
    assert step_targets(trace, "outcome") == [None, None, None, 0]


def test_truncation_drops_whole_steps_and_says_so(tiny_folder, tmp_path):
    trace = Trace(prompt="1", completions=["1 + " * 50] * 4, labels=[True] * 4)
    with pytest.raises(InputError, match=r"2 of the right labels \(50.0%\) lie past the limit of 256 tokens"):
        train(tiny_folder, [trace], tmp_path / "refused")
    assert not list(tmp_path.iterdir())
    wrong = Trace(prompt="1", completions=["3"], labels=[False])
    summary = train(tiny_folder, [trace, wrong], tmp_path / "told", max_steps=1, max_truncated=1)
    assert (summary.labelled_steps, summary.truncated_labels) == (3, 2)
    short = Trace(prompt="1", completions=["2"] * 19, labels=[True] * 19)
    assert (
        train(tiny_folder, [short, short, trace, wrong], tmp_path / "few", max_steps=1).truncated_labels == 2
    )


def test_a_broken_model_is_not_trained_on(make_prm, toy_traces, tmp_path):
    broken = make_prm()
    save_file({"weight": torch.full((32,), torch.nan), "bias": torch.zeros(1)}, broken / "head.safetensors")
    with pytest.raises(PRMError, match="not all finite"):
        train(broken, toy_traces, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_metrics_reach_wandb(tiny_folder, toy_traces, tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    prm_training(tiny_folder, TrainConfig(max_steps=2)).train(
        toy_traces, Job("Train", tmp_path / "out", 0, "project")
    )
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    for key in ("loss", "accuracy", "grad_norm", "tokens_per_second", "saved_tokens", "memory_mb"):
        assert key.encode() in record.read_bytes() and metrics(tmp_path / "out")[-1][key] > 0


@pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["full", "lora"])
def test_a_warm_start_teaches_solutions_and_writes_an_ordinary_folder(tiny_folder, tmp_path, lora):
    (problem,) = problems = arithmetic.generate(1, seed=0)
    config = WarmStartConfig(lr=1e-2, max_steps=200, lora=lora)
    sampling = SamplingConfig(max_new_tokens=40)
    WarmStart(tiny_folder, [], config, sampling).train(problems, Job("Warm", tmp_path))
    ((completion,),) = LocalPolicy.load(tmp_path, sampling).generate([Request(problem.prompt, greedy=True)])
    assert (completion.text, completion.finish_reason) == (problem.solution, "stop")


def test_a_warm_start_stops_at_its_target(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("prm_train.warm_start.identity", id)  # it learns one problem by heart
    problems = arithmetic.generate(1, seed=0)
    config = WarmStartConfig(lr=1e-2, max_steps=500, target_accuracy=0.5, eval_every=10)
    sampling = SamplingConfig(max_new_tokens=40)
    summary = WarmStart(tiny_folder, arithmetic.generate(1, seed=0) * 64, config, sampling).train(
        problems, Job("Warm", tmp_path)
    )
    assert summary.updates < 200
    assert 0.5 <= summary.validation_accuracy < 0.8
    greedy = WarmStart(tiny_folder, arithmetic.generate(1, seed=0), config.but(greedy=True), sampling).train(
        problems, Job("Warm", tmp_path / "greedy")
    )
    assert greedy.validation_accuracy == 1 and greedy.updates < summary.updates


def test_a_warm_start_that_misses_its_target_says_why(tiny_folder, tmp_path, caplog):
    problems, config = arithmetic.generate(1, seed=0), WarmStartConfig(max_steps=1, target_accuracy=0.5)

    def tune(tokens):
        tuning = WarmStart(
            tiny_folder, arithmetic.generate(2, seed=1), config, SamplingConfig(max_new_tokens=tokens)
        )
        return tuning.train(problems, Job("Warm", tmp_path))

    assert tune(1).validation_samples["cut_off"] == 2 and "2 cut_off" in caplog.text
    with pytest.raises(InputError, match="max_new_tokens was 1"):
        tune(40)


def test_an_adapter_that_lacks_weights_is_refused(tiny_folder, toy_traces, tmp_path):
    train(tiny_folder, toy_traces, tmp_path, lora={"rank": 2}, max_steps=1)
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({name: value for name, value in load_file(path).items() if "up_proj" not in name}, path)
    with pytest.raises(InputError, match="up_proj"):
        Scorer.load(tmp_path)
