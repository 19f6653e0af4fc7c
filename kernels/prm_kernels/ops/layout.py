"""Segments, rows and tiles, for both backends. Segment `i` is `offsets[i]:offsets[i + 1]`."""

from typing import Any

import torch
from torch import Tensor


def segment_ids(offsets: Tensor, total: int) -> Tensor:
    """The segment of each of `total` elements."""
    return torch.repeat_interleave(offsets.diff(), output_size=total)


def segment_sums(values: Tensor, offsets: Tensor) -> Tensor:
    return values.new_zeros(len(offsets) - 1).index_add(0, segment_ids(offsets, len(values)), values)


def scatter_rows(rows: Tensor, positions: Tensor, hidden: Tensor) -> Tensor:
    """The gradient of `hidden[positions]`. Repeated positions add up in fp32 and are rounded once."""
    return rows.new_zeros(hidden.shape).index_add_(0, positions, rows).to(hidden.dtype)


def spans(total: int, size: int) -> list[slice]:
    """`range(total)` cut into slices of at most `size`."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def contiguous(*tensors: Tensor | None) -> list[Any]:
    """Kernels assume dense rows. Only a strided tensor is copied, and None stays None."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
