"""Argument checks. Triton reads memory unchecked, so a bad index has to stop here."""

import math

import torch
from torch import Tensor

from prm_kernels.ops.opaque import opaque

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
    fits = tensor.ndim == len(shape)
    for wanted, size in zip(shape, tensor.shape, strict=False):
        fits = fits and (isinstance(wanted, str) or wanted == size)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like hidden, got {tensor.device}")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


# No size goes into these messages, or `torch.compile` would compile again for each.
def indexes(name: str, index: Tensor, table_name: str, table: Tensor) -> Condition:
    return f"{name} must lie in [0, len({table_name}))", ((index >= 0) & (index < len(table))).all()


def partitions(offsets: Tensor, total: int) -> Condition:
    message = "offsets must start at 0, never decrease and end at len(positions)"
    if not len(offsets):
        raise ValueError(message)
    return message, (offsets[0] == 0) & (offsets[-1] == total) & (offsets.diff() >= 0).all()


def check_values(positions: Tensor, *conditions: Condition) -> Tensor:
    """Read all the conditions at once, so that a GPU is waited for only once.

    Go on with the returned positions: then `torch.compile` can neither drop the check nor run it late.
    """
    messages = "\n".join([message for message, _ in conditions])
    return _require(positions, torch.stack([flag for _, flag in conditions]), messages)


@opaque("require", lambda positions, *_: torch.empty_like(positions))
def _require(positions: Tensor, flags: Tensor, messages: str) -> Tensor:
    for message, holds in zip(messages.splitlines(), flags.tolist(), strict=True):
        if not holds:
            raise ValueError(message)
    return positions.clone()
