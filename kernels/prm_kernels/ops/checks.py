"""Argument checks. Triton reads memory unchecked, so a bad index has to stop here."""

import math

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int64,)

# A message, and a boolean scalar that is true when the message does not apply.
Condition = tuple[str, Tensor]


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int | str, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """Check an optional tensor. A string in `shape` names a dimension that may have any size."""
    if tensor is None:
        return
    if tensor.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like hidden, got {tensor.device}")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def indexes(name: str, index: Tensor, size: int) -> Condition:
    return f"{name} must lie in [0, {size})", ((index >= 0) & (index < size)).all()


def partitions(offsets: Tensor, total: int) -> Condition:
    message = f"offsets must start at 0, never decrease and end at len(positions) = {total}"
    if not len(offsets):
        raise ValueError(message)
    return message, (offsets[0] == 0) & (offsets[-1] == total) & (offsets.diff() >= 0).all()


def check_values(*conditions: Condition) -> None:
    """Read all the conditions at once, so that a GPU is waited for only once."""
    messages, flags = zip(*conditions, strict=True)
    for message, holds in zip(messages, torch.stack(flags).tolist(), strict=True):
        if not holds:
            raise ValueError(message)
