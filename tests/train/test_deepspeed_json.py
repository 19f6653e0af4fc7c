import json

import pytest
import torch

from prm import InputError
from prm_train.config import TrainConfig
from prm_train.engine.deepspeed_json import deepspeed_json, settled
from tests.train.runs import metrics, train, weights

# As transformers' trainer takes it.
AUTO = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "sub_group_size": 1e9,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture
def file(tmp_path):
    def write(values):
        (tmp_path / "ds.json").write_text(values if isinstance(values, str) else json.dumps(values))
        return str(tmp_path / "ds.json")

    return write


def test_the_file_decides_what_the_settings_leave_open(file):
    zero = {
        "stage": 2,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "reduce_bucket_size": 1000,
    }
    batch = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    path = file({"zero_optimization": zero, "bfloat16": {"enabled": True}, "gradient_clipping": 0.5, **batch})
    config = settled(TrainConfig(deepspeed=path, zero=2, lr=0.1), ranks=4)
    assert (config.zero, config.offload, config.precision) == (2, "optimizer", "bf16")
    assert (config.clip_norm, config.batch_size, config.lr) == (0.5, 24, 0.1)
    assert zero.items() <= deepspeed_json(config, "bf16", 10)["zero_optimization"].items()


def test_its_optimiser_and_clipping_are_the_ones_that_run(file, make_prm, toy_traces, tmp_path):
    model = make_prm()
    path = file({"optimizer": {"type": "SGD", "params": {"lr": 1e-3}}, "gradient_clipping": 0.5})
    train(model, toy_traces, tmp_path / "out", deepspeed=path, max_steps=1)
    before, after = weights(model), weights(tmp_path / "out")
    assert metrics(tmp_path / "out")[0]["grad_norm"] > 0.5
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before])
    assert moved.norm() == pytest.approx(0.5e-3, rel=1e-2)


def test_auto_values_come_from_the_settings(file, tiny_folder, toy_traces, tmp_path):
    train(tiny_folder, toy_traces, tmp_path / "out", deepspeed=file(AUTO), max_steps=10, warmup=0.2, lr=0.008)
    rates = [row["lr"] for row in metrics(tmp_path / "out")]
    assert max(rates) == pytest.approx(0.008) and rates[-2:] == pytest.approx([0.003, 0.002])


@pytest.mark.parametrize(
    ("values", "settings", "cause"),
    [
        (
            {"zero_optimization": {"stage": 3}, "gradient_clipping": 2},
            {"zero": 2, "clip_norm": 1},
            "zero is 2, but its zero_optimization.stage makes it 3; clip_norm is 1.0, but its",
        ),
        ({"bf16": {"enabled": True}}, {"precision": "fp32"}, "bf16.enabled makes it bf16"),
        ({"fp16": {"enabled": False}}, {"precision": "fp16"}, "fp16.enabled is false"),
        ({"train_batch_size": 64}, {}, "batch_size is 8, but its train_batch_size makes it 64"),
        ({"optimizer": {"type": "SGD", "params": {"lr": 1}}}, {}, "lr is 0.001, but its optimizer.params.lr"),
        (AUTO, {"schedule": "linear"}, "schedule is set, but it has its own scheduler"),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "tensor_parallel cannot apply"),
        ({"zero_optimisation": {"stage": 3}}, {}, "Did you mean zero_optimization"),
        ({"zero_optimization": {"stage": 7}}, {}, "gives a bad value: zero"),
        ({"zero_optimization": {"stgae": 2}}, {}, "(?s)DeepSpeed refuses .*ds.json.*stgae"),
        ({"optimizer": {"type": "Nothing"}}, {}, "DeepSpeed refuses"),
        ({"zero_optimization": {"stage": 1, "overlap_comm": True}}, {}, "overlap_comm needs ZeRO stage 2"),
        ({"optimizer": 3}, {}, "must be JSON objects"),
        ('{"bf16": {},}', {}, "not valid JSON"),
        ("[]", {}, "must hold a JSON object"),
    ],
)
def test_a_conflict_is_named(file, tiny_folder, toy_traces, tmp_path, values, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(tiny_folder, toy_traces[:4], tmp_path / "out", deepspeed=file(values), **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_its_adam_is_ours_and_compiles_nothing(file, make_prm, toy_traces, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("torch.utils.cpp_extension.load", None)
    path, model = file({"optimizer": {"type": kind, "params": {"bias_correction": True}}}), make_prm()
    train(model, toy_traces, tmp_path / "theirs", deepspeed=path, weight_decay=0.1)
    train(model, toy_traces, tmp_path / "ours", weight_decay=0.1)
    torch.testing.assert_close(weights(tmp_path / "theirs"), weights(tmp_path / "ours"))
