"""The one place that chooses between Triton and the PyTorch twins."""

import functools
from typing import Literal, get_args

import torch

from prm_kernels.trials import passes

Backend = Literal["auto", "torch", "triton"]


@torch.compiler.assume_constant_result
def choose_backend(
    backend: Backend, device: torch.device, op: str, dtype: torch.dtype, *sizes: int
) -> Literal["torch", "triton"]:
    """Triton where `op` passes its trial, or else the twin. An explicit choice never falls back."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {backend!r}")
    if backend == "auto":
        return "triton" if triton_suits(device) and passes(op, device, dtype, *sizes) else "torch"
    if backend == "triton":
        if not _triton_imports():
            raise ValueError("backend='triton' needs the triton package; install it or use backend='auto'")
        if device.type != "cuda" and not interpreting():
            raise ValueError(
                f"backend='triton' needs CUDA tensors or TRITON_INTERPRET=1, got tensors on {device}; "
                "use backend='auto'"
            )
    return backend


def interpreting() -> bool:
    """Whether Triton runs its kernels in the CPU interpreter."""
    import triton

    return bool(triton.knobs.runtime.interpret)


@functools.cache
def _triton_imports() -> bool:
    try:
        import triton  # noqa: F401
    except ImportError:
        return False
    return True


@functools.cache
def triton_suits(device: torch.device) -> bool:
    """Before Ampere, as on a T4, the kernels' blocks do not fit the registers."""
    return device.type == "cuda" and _triton_imports() and torch.cuda.get_device_capability(device)[0] >= 8
