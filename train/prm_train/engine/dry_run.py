"""What a training would take, found without loading weights."""

import logging
from typing import Any

import torch
from torch import nn

from prm.errors import InputError
from prm.model.precision import PRECISIONS
from prm_train.config import FitConfig
from prm_train.data.batches import batches
from prm_train.data.store import Index
from prm_train.engine.deepspeed_json import deepspeed_json
from prm_train.engine.ranks import count_ranks, import_deepspeed

log = logging.getLogger(__name__)


def dry_run(
    model: nn.Module, dtype: torch.dtype, index: Index, config: FitConfig, seed: int, copies: int
) -> dict[str, Any]:
    """`model` needs shapes and `requires_grad`, but no values. Each rank holds `copies` more, whole."""
    updates, ranks = sum(1 for _ in batches(index, config, seed)), count_ranks(config.nproc)
    if config.zero and ranks == 1:
        log.warning("The estimate is for one rank. Give `nproc=` with the ranks of all nodes.")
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
        "ranks": ranks,
        "precision": precision,
        "zero": config.zero,
        **_memory(model, dtype.itemsize, config, ranks, copies),
    }


def _memory(model: nn.Module, width: int, config: FitConfig, ranks: int, copies: int) -> dict[str, Any]:
    """DeepSpeed's estimate for the weights that train, plus the frozen ones. Activations come on top."""
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs as stage3
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs as stage2

    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    offload = config.offload != "none"
    frozen = width * (total - trained)
    if config.zero == 3:
        layer = max(sum(p.numel() for p in part.parameters(recurse=False)) for part in model.modules())
        host, device, _ = stage3(trained, layer, ranks, 1, offload, config.offload == "all", zero_init=False)
        host, device = (
            (host + frozen, device) if config.offload == "all" else (host, device + frozen // ranks)
        )
    else:
        host, device = stage2(trained, ranks, 1, offload)
        if config.zero == 0:
            device = stage2(trained, 1, 1, False)[1]
        # It reckons with 2-byte weights, and with gradients that stage 1 does not share out.
        device += frozen + trained * (width * (config.zero == 1) + (width - 2) * (config.zero > 0))
    return {
        "parameters": total,
        "trained_parameters": trained,
        "memory_estimate_gib": {
            "each_device": round((device + copies * width * total) / 2**30, 3),
            "all_hosts": round((host + frozen * ranks) / 2**30, 3),  # each rank loads the whole model first
        },
    }
