"""What a device can do quickly."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


@functools.cache
def cpu() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities()


def has_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(cpu().get("avx512_bf16"))  # every CPU with AMX has it too
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_onednn() -> bool:
    """Whether oneDNN has fast products of its own for this CPU."""
    return torch.backends.mkldnn.is_available() and bool(cpu().get("avx2"))


def mkl_is_held_back() -> bool:
    """Torch multiplies fp32 with MKL, which leaves an AMD CPU's AVX-512 unused."""
    return has_onednn() and bool(cpu().get("avx512_f")) and "AMD" in cpu().get("cpu_name", "")


def onednn_product(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether products are quicker after widening to fp32. On some CPUs they are, eightfold."""
    if device.type != "cpu" or dtype not in (torch.bfloat16, torch.float16) or not cpu().get("avx2"):
        return False
    return not cpu().get("avx512_bf16" if dtype == torch.bfloat16 else "amx_fp16")
