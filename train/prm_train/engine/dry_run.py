"""What a training would take, found without loading weights."""

import logging
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch

from prm.errors import InputError
from prm.model.precision import PRECISIONS
from prm.model.saving import FILE_BYTES
from prm_train.config import EngineConfig, FitConfig
from prm_train.data.batches import batches
from prm_train.data.store import Index
from prm_train.engine.deepspeed_json import deepspeed_json
from prm_train.engine.engine import training_dtype
from prm_train.engine.memory import Estimate, Sizes, estimate
from prm_train.engine.ranks import count_ranks, import_deepspeed

log = logging.getLogger(__name__)

GIB = 2**30
USABLE_SHARE = 0.9  # of a device's memory; its libraries and its allocator take the rest
_LORA_SHARE = 0.005  # of the weights, that a usual adapter trains


def dry_run(sizes: Sizes, dtype: torch.dtype, index: Index, config: FitConfig, seed: int) -> dict[str, Any]:
    updates, ranks = sum(1 for _ in batches(index, config, seed)), count_ranks(config.nproc)
    if config.zero and ranks == 1:
        log.warning(
            "The estimate is for one rank. For more, give `nproc=` with the number of ranks on all nodes "
            "together, one for each GPU."
        )
    precision = PRECISIONS[dtype]
    try:
        import_deepspeed().DeepSpeedConfig(deepspeed_json(config, precision, updates))
    except Exception as error:  # of pydantic, or its own assertions
        raise InputError(f"DeepSpeed refuses {config.deepspeed or 'these settings'}: {error}") from None
    return {
        "examples": index.examples,
        "problems": index.problems,
        "tokens_in_an_epoch": index.tokens,
        "longest_example": index.longest,
        "updates": updates,
        "precision": precision,
        **memory_plan(sizes, config, ranks, index.longest, math.ceil(index.tokens / updates)),
    }


def planned_dtype(config: EngineConfig, model: str | Path) -> torch.dtype:
    return torch.bfloat16 if config.gpu_gib and config.precision == "auto" else training_dtype(config, model)


def capacity_of(config: EngineConfig) -> float:
    """The bytes of a rank's device."""
    if config.gpu_gib:
        return config.gpu_gib * GIB
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return psutil.virtual_memory().total / config.nproc


def memory_plan(
    sizes: Sizes, config: EngineConfig, ranks: int, longest: int, update_tokens: int, retraining: float = 0
) -> dict[str, Any]:
    """`retraining` is the bytes that another model takes between two updates."""
    capacity = capacity_of(config)

    def with_changes(changes: dict[str, Any]) -> Estimate:
        changed, count = config.model_copy(update=changes), changes.get("nproc", ranks)
        tokens = max(longest, min(changed.micro_batch_tokens, math.ceil(update_tokens / count)))
        own = (
            sizes._replace(trained=int(_LORA_SHARE * sizes.total), references=0)
            if "lora.rank" in changes
            else sizes
        )
        found = estimate(own, changed, count, tokens, capacity)
        return found._replace(retraining=max(0, retraining - found.activations))

    found, advice = with_changes({}), []
    section = "train" if isinstance(config, FitConfig) else "selfplay"  # as the command line spells it
    if not (fits := found.peak <= USABLE_SHARE * capacity):
        for options in _remedies(config, ranks, longest):
            peaks = ((changes, with_changes(changes).peak) for changes in options)
            for changes, peak in islice((one for one in peaks if one[1] <= USABLE_SHARE * capacity), 1):
                advice.append(
                    f"{' '.join(f'{section}.{k}={v}' for k, v in changes.items())} needs {peak / GIB:.1f} GiB"
                )
        if found.peak - found.retraining <= USABLE_SHARE * capacity:
            advice.append(f"selfplay.retrain_updates=0 needs {(found.peak - found.retraining) / GIB:.1f} GiB")
        log.warning(
            "This needs about %.1f GiB on each device, which is too much for one of %.1f GiB with a tenth "
            "kept free. %s.",
            found.peak / GIB,
            capacity / GIB,
            "; ".join(advice) or "Take a smaller model, or shorter traces",
        )
    model = sizes.width * sizes.total
    host = (min(model, FILE_BYTES) if config.zero == 3 else model * ranks) + model * (config.offload == "all")
    parts = {name: getattr(found, name) for name in ("weights", "optimizer", "activations", "cache")}
    parts |= {"retraining": found.retraining} if retraining else {}
    parts |= {"each_device": found.peak, "all_hosts": host + 16 * sizes.trained * (config.offload != "none")}
    return {
        "ranks": ranks,
        "zero": config.zero,
        "parameters": sizes.total,
        "trained_parameters": sizes.trained,
        "gradient_checkpointing": found.checkpoints,
        "memory_estimate_gib": {name: round(size / GIB, 3) for name, size in parts.items()},
        "device_gib": round(capacity / GIB, 1),
        "fits": fits,
        "advice": advice,
    }


def _remedies(config: EngineConfig, ranks: int, longest: int) -> Iterator[list[dict[str, Any]]]:
    """Kinds of change, each from its mildest form."""
    base = {"gradient_checkpointing": "auto"} if config.gradient_checkpointing is False else {}
    yield [base, base | {"micro_batch_tokens": longest}]
    yield [base | {"zero": stage} for stage in range(config.zero + 1, 4) if ranks > 1]
    if not config.lora:
        yield [base | {"lora.rank": 16}, base | {"lora.rank": 16, "zero": 3}]
    if config.gpu_gib or torch.cuda.is_available():
        yield [
            base | {"zero": max(2, config.zero), "offload": "optimizer"},
            base | {"zero": 3, "offload": "all"},
        ]
        yield [base | {"zero": 3, "nproc": 2**power} for power in range(ranks.bit_length(), 11)]
