import copy
import math

import pytest
import torch
from transformers import AutoConfig

from prm.model.loading import load_language_model
from prm.records import Preference
from prm.tasks import arithmetic
from prm_train.config import DPOConfig
from prm_train.engine.job import Job
from prm_train.engine.metrics import read_metrics
from prm_train.preferences import PreferenceTuning
from tests.train.runs import weights

PAIRS = [Preference(prompt=p.prompt, chosen="1 + 2", rejected="3") for p in arithmetic.generate(6, seed=0)]


def margin(folder):
    """By the model's own forward pass."""
    model, tokenizer = load_language_model(folder)

    def logprob(prompt, response):
        start, ids = (tokenizer.encode(f"{prompt}\n{rest}") for rest in ("", f"{response}<eos>"))
        table = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(table[place - 1, ids[place]].item() for place in range(len(start), len(ids)))

    return sum(logprob(p.prompt, p.chosen) - logprob(p.prompt, p.rejected) for p in PAIRS) / len(PAIRS)


def tune(model, out, **settings):
    config = DPOConfig(**{"lr": 1e-3, "max_steps": 4, "schedule": "constant"} | settings)
    PreferenceTuning(model, config).train(PAIRS, Job("DPO", out))
    return list(read_metrics(out))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_margin_is_measured_from_the_first_policy(tiny_folder, tmp_path, lora):
    tune(tiny_folder, tmp_path / "three", max_steps=3, lora=lora)
    rows = tune(tiny_folder, tmp_path / "four", lora=lora)
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (
        0.01 < rows[3]["margin"] == pytest.approx(margin(tmp_path / "three") - margin(tiny_folder), abs=1e-3)
    )


def test_two_ranks_with_sharded_weights_equal_one(tiny_folder, tmp_path):
    settings = {"lora": {"rank": 2}, "gradient_checkpointing": True}
    tune(tiny_folder, tmp_path / "one", **settings)
    tune(tiny_folder, tmp_path / "two", nproc=2, zero=3, **settings)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0)


def test_a_think_block_that_the_template_opens_is_closed(tiny_folder, byte_tokenizer, tmp_path):
    tokenizer = copy.deepcopy(byte_tokenizer)
    tokenizer.chat_template += "<think>\n"
    tokenizer.save_pretrained(tmp_path)
    AutoConfig.from_pretrained(tiny_folder, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    _, *responses = PreferenceTuning(tmp_path, DPOConfig()).encoder()("q", ["a", "<think>\nb</think>c"], "")
    assert [tokenizer.decode(ids) for ids in responses] == ["\n</think>\n\na<|end|>", "b</think>c<|end|>"]
