"""Counts the operators and host syncs of small calls to a model of 28 layers, as a GPU would see them.

It needs no GPU. The results must equal the CPU's, and are printed as JSON.
"""

import copy
import json
from contextlib import ExitStack
from unittest import mock

import torch
from pretend_device import DEVICE, Counting, Pretend, move
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Config

from prm import Scorer
from prm.model.backbone import Backbone
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, LoraConfig, ModelSpec
from prm.model.lora import add_lora
from prm.model.reward_model import RewardModel
from prm.model.spreading import spread
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.scorers.base import ScorerConfig
from prm_recipes.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def language_model(lora: bool = False) -> torch.nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=len(TOKENIZER), num_hidden_layers=28, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    if lora:
        add_lora(model, LoraConfig())
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.02)
    return model


def counted(counting: Counting, work) -> tuple[object, torch.Tensor]:
    before = torch.tensor([counting.operators.total(), counting.waits])
    return work(), torch.tensor([counting.operators.total(), counting.waits]) - before


def one_more_step(counting: Counting, head: str) -> torch.Tensor:
    spec = ModelSpec(head=HeadConfig(kind=head))
    models = [model := RewardModel(language_model(), spec.head)]
    torch.nn.init.normal_(model.head.weight, std=0.2)
    models.append(copy.deepcopy(model))
    move(model)
    scores = []
    for one in reversed(models):
        scorer = Scorer(Checkpoint(one, TOKENIZER, spec), "v", ScorerConfig())
        for steps in (2, 3):
            items = [{"prompt": f"{n} + 1", "steps": [f"{n} + {n * 9} = 2"] * steps} for n in range(16)]
            reply, counts = counted(counting, lambda: scorer.score(items))  # noqa: B023
        scores.append([result.scores for result in reply.require()])
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
    return counts


def decoded_token(counting: Counting, lora: bool) -> torch.Tensor:
    """The difference between samples of two tokens and of three."""
    models, samples = [language_model(lora) for _ in range(2)], []
    move(models[1])
    for model in models:
        counts = []
        for tokens in (2, 3):
            policy = LocalPolicy(model, TOKENIZER, SamplingConfig(max_new_tokens=tokens))
            requests = [Request(f"{n} + 1", n=4, seed=n) for n in range(4)]
            groups, count = counted(counting, lambda: policy.generate(requests))  # noqa: B023
            counts.append(count)
        samples.append([one.token_ids for group in groups for one in group])
    assert samples[0] == samples[1]
    return counts[1] - counts[0]


def spread_out(model_type: str) -> None:
    """A model on three devices scores and samples as on the CPU. Llama's layers have a pass of our own."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=len(TOKENIZER), num_hidden_layers=4, **sizes)
    config.update({"initializer_range": 0.2, "pad_token_id": None, "eos_token_id": None, "sliding_window": 4})
    spec, found = ModelSpec(head=HeadConfig(kind="likelihood")), []
    for devices in ([torch.device("cpu")], [torch.device("pretend", number) for number in range(3)]):
        torch.manual_seed(0)
        model = RewardModel(AutoModelForCausalLM.from_config(config).eval(), spec.head)
        torch.nn.init.normal_(model.head.weight, std=0.2)
        spread(model.backbone.model, devices)
        model.head.to(devices[0])
        assert {weight.device for weight in model.parameters()} == {*devices}
        scorer = Scorer(Checkpoint(model, TOKENIZER, spec), "v", ScorerConfig()).twin()
        replies = [scorer.score([{"prompt": "1 + 2", "steps": ["1 + 2 = 3"] * n}]) for n in (1, 2)]
        model.backbone.release()
        policy = LocalPolicy(model.backbone.model, TOKENIZER, SamplingConfig(max_new_tokens=3))
        (sample,) = policy.generate([Request("1 + 2 + 3")])[0]
        found.append([replies[1].require()[0].scores, sample.logprobs])
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def as_triton(counting: Counting, stack: ExitStack) -> None:
    """The attention kernel's launcher runs, and the twin stands in for its one launch."""
    from prm_kernels.attention import paged, paged_torch, paged_triton

    attend, choose = paged_triton.attend, paged.choose_backend

    def launch(query, memory, *rest):
        attend(query, memory, *rest)
        counting.operators["paged_kernel"] += 1
        return Pretend(paged_torch.attend(query.held, memory.held, *rest))

    for module, name, value in [
        (paged, "choose_backend", lambda way, at, *op: "triton" if at == DEVICE else choose(way, at, *op)),
        (paged_triton, "paged_kernel", mock.MagicMock()),
        (paged_triton, "attend", launch),
    ]:
        stack.enter_context(mock.patch.object(module, name, value))


def main() -> None:
    report = {}
    for attention in ("twin", "triton"):
        with Counting() as counting, ExitStack() as stack:
            # The check would be half of the work, and is not counted. `spread_out` runs it on these devices.
            stack.enter_context(mock.patch.object(Backbone, "verify", lambda b: setattr(b, "token_bytes", 1)))
            if attention == "triton":
                as_triton(counting, stack)
            found = {
                "one more step": one_more_step(counting, "linear"),
                "one more step, likelihood head": one_more_step(counting, "likelihood"),
                "a decoded token": decoded_token(counting, False),
                "a decoded token, LoRA": decoded_token(counting, True),
            }
        report[attention] = {
            k: dict(zip(("operators", "syncs"), v.tolist(), strict=True)) for k, v in found.items()
        }
    with Counting():
        for model_type in ("mistral", "phi3"):
            spread_out(model_type)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
