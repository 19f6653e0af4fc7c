"""The estimate against a count, and what a rank holds."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.counting import LiveMemory
from prm import InputError
from prm.model import saving, spreading
from prm.model.lora import add_lora
from prm.policies.base import Request, SamplingConfig
from prm.policies.decoding import PagedDecoder, PlainDecoder
from prm.policies.local import LocalPolicy
from prm_recipes.tiny import tiny_policy, tiny_tokenizer
from prm_train import self_play
from prm_train.config import EngineConfig, TrainConfig
from prm_train.engine.deepspeed_json import deepspeed_json, settled
from prm_train.engine.engine import Engine
from prm_train.engine.memory import Sizes, estimate
from prm_train.engine.ranks import from_every_rank, run_on_ranks
from prm_train.models.policy import TrainedPolicy
from prm_train.objectives.sft import SFTObjective
from tests.train.runs import metrics, train, weights

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "large_models.py"


def test_the_estimate_is_within_a_fifth_of_the_counted_peak():
    cases = "small-zero0", "small-zero2", "small-fp32-zero3", "small-lora", "small-served"
    result = subprocess.run([sys.executable, SCRIPT, *cases], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *trained, served = map(json.loads, result.stdout.splitlines())
    assert [one["estimate"] for one in trained] == pytest.approx([one["counted"] for one in trained], rel=0.2)
    assert served["weights"] == pytest.approx(0.1, abs=0.02)  # half


def test_the_defaults_fit_a_7b_model_with_lora_and_8k_traces():
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            Qwen2Config(num_attention_heads=28, num_key_value_heads=4, **sizes)
        )
    add_lora(model, (config := TrainConfig(lora={})).lora)
    found = estimate(Sizes.of(model, 2), config, 1, 8192, 80 * 2**30)
    assert found.checkpoints and found.peak / 2**30 == pytest.approx(18.6, rel=0.05)  # as counted


def test_self_play_plans_for_its_sampler_and_for_retraining(tiny_folder, make_prm):
    def parts(**settings):
        problems = [{"prompt": "1 + 2", "answer": "3"}]
        plan = self_play(problems, policy=tiny_folder, model=make_prm(), dry_run=True, gpu_gib=1, **settings)
        return plan.fits, plan.memory_estimate_gib

    (fits, alone), (_, apart) = parts(), parts(workers=2, retrain_updates=0)
    assert fits and alone["cache"] == pytest.approx(0.2, abs=0.01) and "retraining" in alone
    assert apart["cache"] == 0 and "retraining" not in apart


def test_prime_s_prm_is_planned_for(small_model, tmp_path):
    for part in (tiny_tokenizer(), small_model(vocab_size=20_000, hidden_size=128)):
        part.save_pretrained(tmp_path)
    problems, apart = [{"prompt": "1 + 2", "answer": "3"}], {"dry_run": True, "workers": 1, "kl": 0}
    alone, both = (
        self_play(problems, policy=tmp_path, advantage=name, **apart).memory_estimate_gib
        for name in ("outcome", "prime")
    )
    assert [both[key] / alone[key] for key in ("weights", "optimizer")] == pytest.approx([2, 2], rel=0.15)


def held(model, out):
    """The most that each rank holds while loading, and then adds while saving."""
    saving.FILE_BYTES, config = 1, EngineConfig(zero=3, precision="fp32")
    with LiveMemory() as memory:
        policy = TrainedPolicy(model, config, 0, None)
    engine = Engine(SFTObjective(policy.backbone), config, 1)
    with LiveMemory() as more:
        engine.write(partial(policy.save, out))
    return from_every_rank((memory.peak, more.peak))


def test_under_zero_3_no_rank_holds_the_whole_model(tmp_path):
    for part in (made := tiny_policy(0, layers=16)):
        part.save_pretrained(tmp_path / "in")
    size = sum(weight.nbytes for weight in made[0].parameters())
    first, second = run_on_ranks(partial(held, tmp_path / "in", tmp_path / "out"), 2)
    # Rank 0 also maps the files, which is no memory of its own.
    assert second[0] < 0.75 * size and first[0] - size < 0.75 * size
    assert max(first[1], second[1]) < 0.75 * size
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "in"), atol=0, rtol=0)


def test_checkpointing_turns_on_when_memory_is_tight(tiny_folder, toy_traces, tmp_path, monkeypatch, caplog):
    train(tiny_folder, toy_traces, tmp_path / "roomy")
    assert "checkpointing" not in caplog.text
    monkeypatch.setattr(Engine, "_free_bytes", lambda _: 10**5)
    train(tiny_folder, toy_traces, tmp_path / "tight")
    assert caplog.text.count("Gradient checkpointing is on") == 1
    torch.testing.assert_close(weights(tmp_path / "tight"), weights(tmp_path / "roomy"))


def test_fp16_takes_the_gradients_of_fp32(tiny_folder, toy_traces, tmp_path, monkeypatch):
    """At stage 0, DeepSpeed would make them 65,536 times too small."""
    (tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 0}, "fp16": {"enabled": true, "loss_scale": 128}}'
    )
    config = settled(TrainConfig(deepspeed=str(tmp_path / "ds.json")), 1)
    assert deepspeed_json(config, "fp16", 1)["zero_optimization"]["stage"] == 1
    train(tiny_folder, toy_traces, tmp_path / "fp32", precision="fp32")
    monkeypatch.setattr(
        "deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", lambda _: True
    )
    train(tiny_folder, toy_traces, tmp_path / "fp16", deepspeed=config.deepspeed)
    half, full = ([row["grad_norm"] for row in metrics(tmp_path / name)] for name in ("fp16", "fp32"))
    assert half == pytest.approx(full, rel=0.02)


@pytest.mark.parametrize(
    ("free", "named", "count"), [(2, None, 1), (0.4, None, 4), (0.4, "cuda", 4), (1.1, "cuda:0", 1)]
)
def test_a_model_takes_more_gpus_only_if_it_needs_them(free, named, count, monkeypatch):
    model, first = torch.nn.Linear(16, 16, bias=False), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(spreading, "free_bytes", lambda _: free * 1024)
    assert spreading.devices_for(model, first, named) == [torch.device("cuda", n) for n in range(count)]
    monkeypatch.setattr(spreading, "free_bytes", lambda _: 200)
    with pytest.raises(InputError, match="Give it more GPUs"):
        spreading.devices_for(model, first, named)


@pytest.mark.parametrize(("family", "decoder"), [("llama", PagedDecoder), ("qwen3_5", PlainDecoder)])
def test_a_sampler_takes_no_more_rows_than_fit(family, decoder, small_model, monkeypatch):
    model, tokenizer, sizes = small_model(family, vocab_size=len(tiny_tokenizer())), tiny_tokenizer(), []
    policy = LocalPolicy(model, tokenizer, SamplingConfig(max_new_tokens=6))
    requests = [Request("1 + 2", n=12)]
    roomy, add = policy.generate(requests), decoder.add
    monkeypatch.setattr(decoder, "add", lambda own, rows: sizes.append(len(rows)) or add(own, rows))
    monkeypatch.setattr("prm.policies.local.free_bytes", lambda _: 20_000)
    assert [one.text for one in policy.generate(requests)[0]] == [one.text for one in roomy[0]]
    assert sum(sizes) == 12 and max(sizes) < 6
