"""The memory of large models on one rank of many, counted with fake tensors, beside the dry run's estimate.

The real engine and the real DeepSpeed take two updates, at real shapes, in a fake process group. It needs no
GPU, and so does not see a GPU's own workspaces, or what its allocator wastes.
"""

import argparse
import gc
import json
import multiprocessing
from contextlib import ExitStack, closing
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from counting import LiveMemory
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM

from prm.model.backbone import Backbone
from prm.model.cache import GPU_SHARE, PagedCache, last_states
from prm.model.config import HeadConfig, ModelSpec
from prm.model.reward_model import RewardModel
from prm.model.spreading import spread
from prm_train.config import TrainConfig
from prm_train.engine.engine import Engine
from prm_train.engine.memory import Sizes, estimate
from prm_train.engine.ranks import import_deepspeed
from prm_train.engine.sharding import loading_shards
from prm_train.models.reward_model import choose_weights
from prm_train.objectives.steps import StepExample, StepObjective

GIB, GPU_GIB = 2**30, 80
SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
MODELS = {
    "small": ("qwen2", (1024, 4096, 6, 8, 2), {"vocab_size": 8192}),
    "Qwen2.5-7B": ("qwen2", (3584, 18944, 28, 28, 4), {"vocab_size": 152064}),
    "Qwen2.5-72B": ("qwen2", (8192, 29568, 80, 64, 8), {"vocab_size": 152064}),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), {"vocab_size": 151936, **EXPERTS}),
    "Gemma-3-12B": ("gemma3_text", (3840, 15360, 48, 16, 8), {"vocab_size": 262208, "sliding_window": 1024}),
    "Qwen3.5-9B": ("qwen3_5_text", (4096, 12288, 32, 16, 4), {}),
    "gpt-oss-20b": ("gpt_oss", (2880, 2880, 24, 64, 8), {"num_local_experts": 32}),
}


class Case(NamedTuple):
    model: str
    tokens: int
    ranks: int
    settings: dict


LORA = {"lora": {}}
CASES = {
    "7b-lora": Case("Qwen2.5-7B", 8192, 1, LORA),
    "7b-lora-short": Case("Qwen2.5-7B", 4096, 1, LORA),
    "7b-zero2": Case("Qwen2.5-7B", 8192, 8, {"zero": 2}),
    "72b-zero3": Case("Qwen2.5-72B", 8192, 32, {"zero": 3}),
    "moe-lora": Case("Qwen3-30B-A3B", 16384, 1, LORA),
    "gemma-lora": Case("Gemma-3-12B", 8192, 1, LORA | {"head": {"kind": "likelihood"}}),
    "hybrid-lora": Case("Qwen3.5-9B", 1024, 1, LORA),
    "gpt-oss-lora": Case("gpt-oss-20b", 8192, 1, LORA),
    **{f"small-zero{n}": Case("small", 1024, 4, {"zero": n}) for n in range(4)},
    **{f"small-fp32-zero{n}": Case("small", 256, 4, {"zero": n, "precision": "fp32"}) for n in range(4)},
    "small-lora": Case("small", 4096, 1, LORA | {"gradient_checkpointing": True}),
}
SERVED = {"72b-served": ("Qwen2.5-72B", 4, 20, 8192), "small-served": ("small", 2, 2, 1024)}


def build(name: str, dtype: torch.dtype) -> torch.nn.Module:
    kind, sizes, more = MODELS[name]
    config = AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **more)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def converted(module: torch.nn.Module, convert, recurse: bool = True) -> torch.nn.Module:
    """Torch's own way would swap the tensors, which fake ones refuse."""
    for weight in module.parameters(recurse):
        if (new := convert(weight.detach())).dtype != weight.dtype:
            weight.data = new
    return module


def as_on_a_gpu(stack: ExitStack, memory: LiveMemory) -> None:
    """Whatever would compare values, or wait for another rank, is left out."""
    for name, stand_in in {
        "torch.nn.Module._apply": converted,
        "prm.model.backbone.Backbone.verify": lambda _: None,
        "prm_kernels.attention.attention_path": lambda *_: "torch-varlen",
        "prm_kernels.ops.checks.check_values": lambda positions, *_: positions,
        "prm_train.engine.engine.Engine._free_bytes": lambda _: GPU_GIB * GIB - memory.now,
        "prm_train.engine.engine.Engine._require_finite": lambda *_: None,
        "prm_train.engine.engine.highest": lambda *values: values,
        "prm_train.engine.sharding.highest": lambda *values: values,
        "deepspeed.runtime.zero.utils.assert_lst_len_same_as_other_ranks": lambda *_: None,
        "deepspeed.runtime.zero.partition_parameters.assert_ints_same_as_other_ranks": lambda *_: None,
        "deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks": lambda *_: (
            None
        ),
    }.items():
        stack.enter_context(mock.patch(name, stand_in))


def training(case: Case) -> dict[str, float]:
    config = TrainConfig(**{"precision": "bf16", "micro_batch_tokens": case.tokens} | case.settings)
    dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
    spec = ModelSpec(head=config.head or HeadConfig())
    with torch.device("meta"):
        choose_weights(skeleton := build(case.model, dtype), None, spec, config)
    planned = estimate(Sizes.of(skeleton, dtype.itemsize), config, case.ranks, case.tokens, GPU_GIB * GIB)

    def example(token: int, tokens: int) -> StepExample:
        segments = [(token,) * 128] * (tokens // 128)
        return StepExample(segments, [1.0] * (len(segments) - 1), True)

    dist.init_process_group("fake", rank=0, world_size=case.ranks, store=FakeStore())
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        as_on_a_gpu(stack, memory := stack.enter_context(LiveMemory(fake=True)))
        with loading_shards(config, dtype):
            model = RewardModel(build(case.model, dtype), spec.head)
        model.backbone.uses_tree = not model.backbone.family.other_layers
        choose_weights(model.backbone.model, None, spec, config)
        engine = stack.enter_context(closing(Engine(StepObjective(model, 1.0), config, 2)))
        loading = memory.take_peak()
        engine.update([example(0, 256)])  # which makes the optimiser's state
        gc.collect()
        engine.update([example(token, case.tokens) for token in range(2 * case.ranks)])
        assert engine._engine.was_step_applied()
    found = {"loading": loading, "counted": memory.peak, "estimate": planned.peak}
    return {name: round(size / GIB, 2) for name, size in found.items()} | {"checkpoints": engine._checkpoints}


def serving(name: str, gpus: int, traces: int, tokens: int) -> dict[str, float]:
    """The fullest device, after more traces than the cache holds."""
    from pretend_device import Counting, Pretend  # which registers them for the whole process

    each = {torch.device("pretend", number): LiveMemory() for number in range(gpus)}

    class Devices(Counting):
        def made(self, device: torch.device, values: torch.Tensor) -> torch.Tensor:
            if device in each:  # one more stands for the host
                each[device].count(values.untyped_storage())
            return super().made(device, values)

    with (
        mock.patch("prm.model.backbone.Backbone.verify"),
        mock.patch("prm.model.backbone.paged_attention", lambda query, *_, **__: torch.empty_like(query)),
        LiveMemory(fake=True),
        Devices(),
    ):
        with torch.device("meta"):
            model = build(name, torch.bfloat16)
        for module in model.modules():
            for key, one in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                values = Pretend(torch.empty(one.shape, dtype=one.dtype), torch.device("pretend", gpus))
                setattr(module, key, torch.nn.Parameter(values) if one.requires_grad else values)
        torch.__future__.set_overwrite_module_params_on_conversion(True)  # or their values would stay behind
        spread(model, list(each))
        weights = max(memory.now for memory in each.values())
        cache = PagedCache(Backbone(model), int(GPU_SHARE * gpus * (GPU_GIB * GIB - weights)) // 2**20)
        for readings in cache.read([[(number,) * tokens] for number in range(traces)], 4096):
            last_states([one.segments[-1][-1] for one in readings])
    found = {
        "weights": weights,
        "cache": cache.size / gpus,
        "counted": max(one.peak for one in each.values()),
    }
    return {name: round(size / GIB, 2) for name, size in found.items()}


def measure(name: str) -> None:
    found = serving(*SERVED[name]) if name in SERVED else training(CASES[name])
    print(json.dumps({"case": name} | found), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join([*CASES, *SERVED])}")
    names = parser.parse_args().cases or [*CASES, *SERVED]
    import_deepspeed()
    # DeepSpeed keeps its groups for good, so each case has a process of its own.
    for name in names:
        (process := multiprocessing.get_context("fork").Process(target=measure, args=[name])).start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{name} failed.")


if __name__ == "__main__":
    main()
