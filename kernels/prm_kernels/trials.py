"""A fast path is tried once on each device before it is chosen, since a build may not suit the GPU."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

log = logging.getLogger(__name__)


@functools.cache
def passes(name: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    """Whether one of `selfcheck`'s paths runs there, and agrees with the plain one."""
    from prm_kernels.selfcheck import TOLERANCES, measure

    def trial() -> float:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return measure(name, device, dtype, *sizes)

    try:
        # A new thread is free of the caller's autocast, inference mode and checkpointing.
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(trial).result()
        # Looser than `prm doctor`: a caller may allow TF32, and a wrong kernel is far off.
        fault = None if error <= max(TOLERANCES[dtype], 5e-3) else f"a relative error of {error:.1e}"
    except torch.OutOfMemoryError:
        raise  # which says nothing of the path
    except Exception as failure:  # of a compiler, a driver or a library; they share no base class
        fault = cause(failure)
    if fault:
        log.warning("The fast %s failed its trial on %s, so a slower path runs: %s", name, device, fault)
    return not fault


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
