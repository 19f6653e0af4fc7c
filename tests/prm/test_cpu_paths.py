"""Each CPU's route gives the plain result. A CPU that lacks an instruction runs that route all the same."""

import copy
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from prm import Scorer
from prm.model import products
from prm.model.checkpoint import Checkpoint
from prm.model.config import LoraConfig, ModelSpec
from prm.model.lora import add_lora
from prm.model.reward_model import RewardModel
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm_kernels import cores, hardware
from prm_recipes.tiny import tiny_tokenizer
from prm_train.config import EngineConfig
from prm_train.engine.engine import training_dtype

pytestmark = pytest.mark.skipif(not hardware.has_onednn(), reason="needs an x86 CPU with oneDNN")

AVX2 = {"avx2": True, "cpu_name": "AMD EPYC"}
CPUS = {
    "avx2": AVX2,
    "avx512": AVX2 | {"avx512_f": True},
    "bf16": AVX2 | {"avx512_f": True, "avx512_bf16": True},
}
ITEMS = [{"prompt": "7 + 5", "steps": [f"7 + {n} = 12", "1 + " * 4 * n + "1"]} for n in range(8)]


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(products, "LARGE", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda name: monkeypatch.setattr(hardware, "cpu", lambda: CPUS[name])


@pytest.fixture
def saved(small_model, tmp_path):
    """Gives a folder, and the plain model in it with its head's weight."""

    def save(model_type="llama", dtype=torch.float32, **changes):
        plain = small_model(model_type, vocab_size=len(tiny_tokenizer()), **changes).cpu()
        for name, weight in plain.named_parameters():
            if "bias" in name or "norm" in name:
                weight.data += torch.randn_like(weight) / 4
        model = RewardModel(copy.deepcopy(plain).to(dtype), ModelSpec().head)
        torch.nn.init.normal_(model.head.weight, std=0.1)
        Checkpoint(model, tiny_tokenizer(), ModelSpec()).save(tmp_path)
        return tmp_path, plain, model.head.weight

    return save


def plain_scores(scorer, plain, weight):
    scores = []
    for item in ITEMS:
        trace = scorer.encoder.encode(item["prompt"], item["steps"])
        hidden = plain.base_model(torch.tensor([sum(trace, ())])).last_hidden_state[0]
        scores += (hidden[[len(trace[0] + trace[1]) - 1, -1]] @ weight).sigmoid().tolist()
    return scores


def scores(scorer, items=ITEMS):
    return [score for result in scorer.score(items).require() for score in result.scores]


@pytest.mark.parametrize(
    ("model_type", "changes", "layer"),
    [
        ("llama", {}, "Columns"),
        ("qwen2", {}, "Columns"),
        ("qwen3", {}, "Columns"),
        ("mistral", {"sliding_window": 30}, "Columns"),  # some of the items are longer
        *((model_type, {}, "PackedLinear") for model_type in ("gemma3_text", "olmo2", "olmo3")),
        ("gemma2", {}, "Linear"),
    ],
)
def test_packed_weights_give_the_plain_scores_in_any_batch(model_type, changes, layer, saved, on_cpu):
    folder, plain, weight = saved(model_type, **changes)
    scorer = Scorer.load(folder)
    assert type(scorer.model.backbone.model.model.layers[0].self_attn.k_proj).__name__ == layer
    expected = pytest.approx(plain_scores(scorer, plain, weight), abs=1e-5)
    assert scores(scorer) == expected
    scorer.forget()
    assert [score for item in ITEMS for score in scores(scorer.twin(), [item])] == expected


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.06), ("bf16", 0.03), ("fp16", 0.005)])
def test_lower_precisions_stay_close_with_biases_too(precision, tolerance, saved, on_cpu):
    on_cpu("avx2")
    folder, plain, weight = saved("qwen2")
    scorer = Scorer.load(folder, precision=precision)
    assert scores(scorer) == pytest.approx(plain_scores(scorer, plain, weight), abs=tolerance)


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_policy_in_training_is_sampled_from_its_own_weights(cpu, lora, saved, on_cpu):
    on_cpu(cpu)
    _, model, _ = saved("qwen2")
    if lora:
        add_lora(model, LoraConfig(rank=2, alpha=3), head=True)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.3)
    policy = LocalPolicy(model, tiny_tokenizer(), SamplingConfig(max_new_tokens=9))
    for one in policy.generate([Request("1 + 1", n=40)])[0]:
        tokens = torch.tensor([*one.prompt_ids, *one.token_ids])
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        assert one.logprobs == pytest.approx(logprobs[-len(one.token_ids) :].tolist(), abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "int8"])
def test_a_prm_with_an_adapter_scores_in_every_precision(precision, saved, on_cpu, tmp_path):
    on_cpu("avx2")
    folder, _, weight = saved()
    checkpoint = Checkpoint.load(folder)
    checkpoint.adapter = add_lora(model := checkpoint.model.backbone.model, LoraConfig(rank=2, alpha=2))
    for name, matrix in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(matrix, std=0.1)
    checkpoint.model.backbone.release()
    checkpoint.save(tmp_path / "adapted")
    scorer = Scorer.load(tmp_path / "adapted", precision=precision)
    assert scores(scorer) == pytest.approx(plain_scores(scorer, model, weight), abs=0.06)


def test_packed_weights_refuse_to_be_saved(saved, on_cpu):
    with pytest.raises(RuntimeError, match="Load the model again"):
        Scorer.load(saved()[0]).model.state_dict()


def test_a_loaded_policy_is_packed_and_samples_the_same(saved, on_cpu):
    folder, plain, _ = saved()
    config, requests = SamplingConfig(max_new_tokens=9), [Request("1 + 1", n=8)]
    policies = LocalPolicy.load(folder, config), LocalPolicy(plain, tiny_tokenizer(), config)
    assert isinstance(policies[0].model.lm_head, products.PackedLinear)
    packed, expected = ([one.token_ids for one in policy.generate(requests)[0]] for policy in policies)
    assert packed == expected


@pytest.mark.parametrize(
    ("cpu", "stored", "chosen"),
    [
        ("bf16", torch.bfloat16, torch.bfloat16),
        ("bf16", torch.float32, torch.float32),
        ("bf16", torch.float16, torch.float32),
        ("avx512", torch.bfloat16, torch.float32),
        ("avx2", torch.bfloat16, torch.float32),
    ],
)
def test_auto_is_bf16_only_where_it_is_quick_and_rounds_no_weight(
    cpu, stored, chosen, saved, on_cpu, monkeypatch
):
    on_cpu(cpu)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(products, "LARGE", 2**40)
    folder, plain, weight = saved(dtype=stored)
    scorer = Scorer.load(folder)
    assert scorer.model.backbone.model.dtype == chosen
    assert scores(scorer) == pytest.approx(plain_scores(scorer, plain, weight), abs=0.03)
    assert LocalPolicy.load(folder, SamplingConfig()).model.dtype == chosen
    assert training_dtype(EngineConfig(), folder) == chosen


@pytest.mark.skipif(
    not os.path.exists("/proc/self/schedstat") or len(os.sched_getaffinity(0)) < 2,
    reason="needs two Linux cores",
)
def test_spare_teams_are_parked_while_the_cores_are_crowded(monkeypatch):
    def parked():
        return [thread for thread in threading.enumerate() if thread.name == "prm-parked"]

    watch, threads, others = cores._Cores(), torch.get_num_threads(), parked()
    torch.set_num_threads(len(allowed := os.sched_getaffinity(0)))
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in allowed]
    try:
        deadline = time.monotonic() + 60
        while not watch.parked and time.monotonic() < deadline:
            torch.ones(2**20).sum()
            watch.look()
        (team,) = set(parked()) - set(others)
        monkeypatch.setattr(cores, "_waited", lambda: 0.0)
        monkeypatch.setattr(cores, "CALM_SECONDS", 0)
        monkeypatch.setattr(cores, "INTERVAL_SECONDS", 0)
        watch.look()
        team.join(60)
        assert not (watch.parked or team.is_alive())
    finally:
        torch.set_num_threads(threads)
        for loop in loops:
            loop.kill()
            loop.wait()
