"""This year's model families, each as a tiny random model, against transformers' own forward pass."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Qwen3_5Config

from prm import Item, Scorer
from prm.model import saving
from prm.model.checkpoint import Checkpoint
from prm.model.loading import context_length, load_language_model
from prm.model.lora import rounded_at_random
from prm.model.shards import whole
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.records import Preference
from prm_recipes.tiny import tiny_tokenizer
from prm_train import dpo
from prm_train.config import EngineConfig
from prm_train.engine.ranks import run_on_ranks
from prm_train.models.policy import TrainedPolicy
from tests.conftest import TOWERS, long_rope
from tests.train.runs import LIKELIHOOD, train, train_each, weights

FAMILIES = ["qwen3_moe", "gemma3", "gpt_oss", "olmo3", "phi3", "qwen3_5", "qwen3_next"]
IDS = torch.arange(3, 15)[None]


@pytest.fixture(scope="module")
def base(small_model, tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("families"), tiny_tokenizer()

    def make(family, dtype=torch.float32):
        if not (folder := root / f"{family} {dtype}").exists():
            model = small_model(family, vocab_size=len(tokenizer), max_position_embeddings=300)
            if family == "qwen3_5":  # it is published with a vision tower, which we load it without
                config = Qwen3_5Config(text_config=model.config.to_dict(), vision_config=TOWERS[family])
                model = AutoModelForImageTextToText.from_config(config)
            for part in (model.to(dtype), tokenizer):
                part.save_pretrained(folder)
        return folder

    return make


def adapted(folder, precision="fp32", size=0.1, **lora):
    policy = TrainedPolicy(folder, EngineConfig(lora={"rank": 2, **lora}, precision=precision), 0, None)
    for name, weight in policy.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=size)
    policy.backbone.release()
    return policy


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_the_model_s_own_probabilities_past_the_window(base, family):
    policy = LocalPolicy.load(base(family), SamplingConfig(max_new_tokens=9, temperature=1, device="cpu"))
    plain = AutoModelForCausalLM.from_pretrained(base(family))
    assert context_length(policy.model) == 300
    for group in policy.generate([Request("1 + 2 + 3", n=2), Request("4", n=1)]):
        for one in group:
            ids = torch.tensor([*one.prompt_ids, *one.token_ids])
            own = plain(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[-one.tokens :, 0]
            assert one.logprobs == pytest.approx(own.tolist(), abs=1e-4)


def test_a_sample_follows_the_model_where_its_rotary_embedding_changes(small_model):
    model = small_model(
        "phi3", vocab_size=len(tokenizer := tiny_tokenizer()), eos_token_id=None, **long_rope(8)
    )
    policy = LocalPolicy(model, tokenizer, SamplingConfig(max_new_tokens=9, temperature=1))
    ((one,),) = policy.generate([Request("1 + 2")])
    ids = torch.tensor([*one.prompt_ids, *one.token_ids], device=model.device)
    own = [
        model(ids[None, :n]).logits[0, -1].log_softmax(0)[ids[n]].item()
        for n in range(len(one.prompt_ids), len(ids))
    ]
    assert len(ids) > 10 and one.logprobs == pytest.approx(own, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prm_trains_with_lora_and_scores_as_it_was_saved(base, family, toy_traces, tmp_path):
    train(base(family), toy_traces[:16], tmp_path, lr=1e-2, lora={"rank": 2}, head=LIKELIHOOD)
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert all(value.any() for value in adapter.values())
    assert not [key for key in adapter if "vision" in key or "expert" in key]
    merged, items = Scorer.load(tmp_path, device="cpu"), list(map(Item.of, toy_traces[:4]))
    apart = Scorer(Checkpoint.load(tmp_path), "", merged.config)
    apart.model.backbone.uses_tree = apart.model.backbone.fuses = False
    for ours, plain in zip(merged.score(items), apart.score(items), strict=True):
        assert torch.tensor(ours.scores).logit() == pytest.approx(
            torch.tensor(plain.scores).logit(), abs=1e-3
        )


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_moe", {"targets": ["gate_proj", "up_proj", "down_proj"]}),
    ],
    ids=str,
)
def test_a_policy_is_saved_in_parts_with_its_adapter_merged(base, family, lora, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", 1)
    (policy := adapted(base(family), **lora)).save(tmp_path, whole)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    before, after = (load_language_model(folder)[0](IDS).logits for folder in (base(family), tmp_path))
    torch.testing.assert_close(after, policy.model(IDS).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(before, after, atol=0.01)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_moe"])
def test_an_adapter_for_a_server_names_layers_of_the_published_model(base, family, tmp_path):
    adapted(base(family)).save_adapter(tmp_path, whole)
    loader = AutoModelForCausalLM if family == "qwen3_moe" else AutoModelForImageTextToText
    layers = {f"base_model.model.{name}" for name, _ in loader.from_pretrained(base(family)).named_modules()}
    assert {key.partition(".lora_")[0] for key in weights(tmp_path)} < layers


def test_a_light_tuning_survives_in_bf16(base, tmp_path):
    """Rounding to the nearest would keep almost none of it."""
    (policy := adapted(folder := base("olmo3", torch.bfloat16), "bf16", size=2e-5)).save(tmp_path, whole)
    assert {value.dtype for value in weights(tmp_path).values()} == {torch.bfloat16}
    before, after, kept, wanted = weights(folder), weights(tmp_path), 0, 0
    for name, layer in policy.model.named_modules():
        if hasattr(layer, "lora_A"):
            change = layer.get_delta_weight("default").float()
            kept += ((after[f"{name}.weight"].float() - before[f"{name}.weight"].float()) * change).sum()
            wanted += change.square().sum()
    assert (kept / wanted).item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_random_rounding_keeps_the_mean_and_exact_values(dtype):
    for value in (1.0003, -0.9999, 0.0, 0.5):
        rounded = rounded_at_random(torch.full((50_000,), value), dtype).float()
        assert rounded.mean() == pytest.approx(value, abs=3e-5) and len(rounded.unique()) <= 2


def test_a_lora_prm_keeps_its_base_as_it_was_stored(base, toy_traces, tmp_path):
    train(folder := base("olmo3", torch.bfloat16), toy_traces[:16], tmp_path, lora={}, precision="fp32")
    saved, first = (load_file(one / "model.safetensors") for one in (tmp_path, folder))
    torch.testing.assert_close(saved, first, atol=0, rtol=0)


@pytest.fixture(scope="module")
def four_bits(small_model, tmp_path_factory):
    """gpt-oss as it is published."""
    tmp_path, tokenizer = tmp_path_factory.mktemp("four"), tiny_tokenizer()
    for part in (small_model("gpt_oss", intermediate_size=32, vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path)
    stored, config = weights(tmp_path), json.loads((tmp_path / "config.json").read_text())
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, _, outputs = stored.pop(key).shape
        stored[f"{key}_blocks"] = 0x20 + torch.randint(3, (experts, outputs, 1, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.full((experts, outputs, 1), 125, dtype=torch.uint8)  # a quarter
    save_file({key: value.clone() for key, value in stored.items()}, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    quantized = {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config | quantized))
    return tmp_path


def test_gpt_oss_is_widened_and_saved(four_bits, tmp_path):
    adapted(four_bits).save(tmp_path, whole)
    model, _ = load_language_model(tmp_path)
    assert model.model.layers[0].mlp.experts.down_proj.unique().tolist() == [0, 0.125, 0.25]


def on_two_ranks(prms, policies, limits):
    saving.FILE_BYTES = 1
    train_each(prms)
    for model, out in policies:
        tune(model, out, deepspeed=limits)


def tune(model, out, **settings):
    pairs = [Preference(prompt=f"{n} + 1", chosen=f"{n + 1}", rejected="0 0") for n in range(5)]
    rows = [pair.model_dump(include={"prompt", "chosen", "rejected"}) for pair in pairs]
    dpo(rows, model=model, out=out, lr=1e-4, max_steps=3, batch_size=3, precision="fp32", **settings)


def test_zero_3_gives_the_weights_of_one_rank(base, four_bits, toy_traces, tmp_path):
    # As for a large model, DeepSpeed cannot keep all weights gathered, and fetches ahead.
    limits = {"max_reuse_distance": 0, "max_live_parameters": 6000, "prefetch_bucket_size": 3000}
    zero = {"stage": 3} | {f"stage3_{key}": value for key, value in limits.items()}
    (file := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    common = {"head": LIKELIHOOD, "precision": "fp32", "micro_batch_tokens": 60, "lr": 1e-4, "batch_size": 4}
    lora = {"lora": {"rank": 2}, "gradient_checkpointing": True}
    cases = {"qwen3_moe": {}, "gemma3": {}, "gpt_oss": lora, "qwen3_5": lora}

    def runs(name, **launch):
        return [
            (
                four_bits if f == "gpt_oss" else base(f),
                toy_traces[:12],
                tmp_path / name / f,
                common | own | launch,
            )
            for f, own in cases.items()
        ]

    train_each(runs("one"))
    tune(base("olmo3"), tmp_path / "one/dpo")
    run_on_ranks(
        partial(
            on_two_ranks, runs("two", deepspeed=str(file)), [(base("olmo3"), tmp_path / "two/dpo")], str(file)
        ),
        2,
    )
    for name in (*cases, "dpo"):
        assert (tmp_path / "two" / name / "model.safetensors.index.json").exists()
        torch.testing.assert_close(*(weights(tmp_path / n / name) for n in ("two", "one")), atol=5e-5, rtol=0)
