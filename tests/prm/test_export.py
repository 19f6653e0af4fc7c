import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from prm import InputError, Scorer
from prm.model.checkpoint import Checkpoint
from prm.model.config import ImportConfig, LoraConfig, ModelSpec
from prm.model.export import export
from prm.model.lora import add_lora
from prm.model.reward_model import RewardModel

ITEM = {"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 8"]}  # the model card's


@pytest.fixture
def checkpoint(small_model, byte_tokenizer, tmp_path):
    def make(model_type="llama"):
        model = small_model(model_type, vocab_size=len(byte_tokenizer)).cpu()
        spec = ModelSpec(temperature=1.7, threshold=0.3, split="lines")
        reward_model, adapter = RewardModel(model, spec.head), add_lora(model, LoraConfig(rank=4))
        for parameter in reward_model.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.1)
        Checkpoint(reward_model, byte_tokenizer, spec, adapter).save(tmp_path / "prm")
        return tmp_path / "prm"

    return make


def test_the_model_card_s_code_gets_our_scores_with_transformers_alone(checkpoint, tmp_path):
    folder = checkpoint()
    assert export(folder, tmp_path / "plain", ImportConfig(), "auto")["merged_adapter"]
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "plain" / "README.md").read_text(), re.DOTALL)
    alone = "import sys; sys.modules.update(prm=None, prm_kernels=None)\n"
    printed = subprocess.check_output([sys.executable, "-c", alone + code], cwd=tmp_path)
    ours = Scorer.load(folder, device="cpu").score([ITEM])[0].scores
    assert json.loads(printed) == pytest.approx(ours, abs=1e-5) and abs(ours[0] - ours[1]) > 0.01
    assert not [
        path for path in (tmp_path / "plain").iterdir() if "adapter" in path.name or path.name == "prm.json"
    ]


@pytest.mark.parametrize(
    ("model_type", "precision", "tolerance"),
    [("qwen3", "auto", 1e-5), ("gpt2", "auto", 1e-5), ("llama", "bf16", 0.02)],
)
def test_an_export_loads_again_as_it_was(checkpoint, tmp_path, model_type, precision, tolerance):
    folder = checkpoint(model_type)
    export(folder, tmp_path / "plain", ImportConfig(), precision)
    before, after = (Scorer.load(path, device="cpu") for path in (folder, tmp_path / "plain"))
    assert after.score([ITEM])[0].scores == pytest.approx(before.score([ITEM])[0].scores, abs=tolerance)
    assert (after.spec.threshold, after.spec.split) == (0.3, "lines")

    config = json.loads((tmp_path / "plain" / "config.json").read_text())
    config["stepwise_prm"]["format_version"] += 1
    (tmp_path / "plain" / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="newer format_version"):
        Scorer.load(tmp_path / "plain")


def test_what_a_token_classifier_cannot_be_is_refused(make_prm, checkpoint, tmp_path):
    with pytest.raises(InputError, match="has the likelihood head"):
        export(make_prm(kind="likelihood"), tmp_path / "plain", ImportConfig(), "auto")
    with pytest.raises(InputError, match="no token classifier for the model type granite"):
        export(checkpoint("granite"), tmp_path / "plain", ImportConfig(), "auto")
    assert not (tmp_path / "plain").exists()


def test_a_small_adapter_on_a_bf16_base_is_not_rounded_away(small_model, byte_tokenizer, tmp_path):
    model = small_model(vocab_size=len(byte_tokenizer)).cpu().bfloat16()
    reward_model, adapter = RewardModel(model, ModelSpec().head), add_lora(model, LoraConfig(rank=4))
    layer = model.model.layers[0].mlp.up_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-4)
    Checkpoint(reward_model, byte_tokenizer, ModelSpec(), adapter).save(tmp_path / "prm")
    assert export(tmp_path / "prm", tmp_path / "plain", ImportConfig(), "auto")["precision"] == "fp32"
    merged = load_file(tmp_path / "plain" / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    torch.testing.assert_close(merged - layer.weight, layer.get_delta_weight("default"), atol=1e-7, rtol=0)
    half = Scorer.load(tmp_path / "prm", precision="bf16")
    assert half.model.backbone.model.model.layers[0].mlp.up_proj.lora_B and half.score([ITEM]).require()
