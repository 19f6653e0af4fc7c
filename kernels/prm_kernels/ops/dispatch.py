"""The one place that chooses between Triton and the PyTorch twins."""

import functools
import logging
import os
import shutil
from typing import Literal, get_args

import torch

Backend = Literal["auto", "torch", "triton"]


@torch.compiler.assume_constant_result
def choose_backend(backend: Backend, device: torch.device) -> Literal["torch", "triton"]:
    """Triton for CUDA tensors when it can run, the twin otherwise. An explicit choice never falls back."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {backend!r}")
    if backend == "auto":
        return "triton" if device.type == "cuda" and _triton_imports() and _has_compiler() else "torch"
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
def _has_compiler() -> bool:
    """Triton builds each kernel's launcher with a C compiler."""
    found = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    if not found:
        logging.getLogger(__name__).warning("Using the PyTorch kernels: Triton needs a C compiler.")
    return found
