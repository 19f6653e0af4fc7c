"""Segments, rows and tiles, for both backends. Segment `i` is `offsets[i]:offsets[i + 1]`."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """From the CPU. A plain copy would first wait for all the work that a GPU has queued."""
    return values.to(device, non_blocking=device.type == "cuda")


def segment_ids(offsets: Tensor, total: int) -> Tensor:
    """The segment of each of `total` elements."""
    return torch.repeat_interleave(offsets.diff(), output_size=total)


def segment_sums(values: Tensor, offsets: Tensor) -> Tensor:
    sums = values.new_zeros(len(offsets) - 1, *values.shape[1:])
    return sums.index_add(0, segment_ids(offsets, len(values)), values)


def scatter_rows(rows: Tensor, positions: Tensor, hidden: Tensor) -> Tensor:
    """The gradient of `hidden[positions]`. Repeated positions add up in fp32 and are rounded once."""
    return _scatter(rows, positions, hidden.shape, hidden.dtype)


def gather_rows(source: Tensor, positions: Tensor) -> Tensor:
    """`source[positions]`, with the gradient of `scatter_rows`."""
    if source.dtype == torch.float32 or not source.requires_grad:
        return source.index_select(0, positions)
    return _Gather.apply(source, positions, source.dtype)


def gather_fp32(source: Tensor, positions: Tensor) -> Tensor:
    """The same, widened."""
    return _Gather.apply(source, positions, torch.float32)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(positions)
        ctx.shape, ctx.dtype = source.shape, source.dtype
        return source.index_select(0, positions).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _scatter(grad.float(), ctx.saved_tensors[0], ctx.shape, ctx.dtype), None, None


def _scatter(rows: Tensor, positions: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32 or 2 * len(positions) > shape[0]:
        return rows.new_zeros(shape).index_add_(0, positions, rows).to(dtype)
    # Few rows are read: add up each position's in one of them, and spare an fp32 copy of all the others.
    numbers = torch.arange(len(positions), device=positions.device)
    owners = positions.new_zeros(shape[0]).scatter_reduce_(0, positions, numbers, "amax")[positions]
    sums = torch.zeros_like(rows).index_add_(0, owners, rows)[owners]
    return rows.new_zeros(shape, dtype=dtype).index_copy_(0, positions, sums.to(dtype))


def spans(total: int, size: int) -> list[slice]:
    """`range(total)` cut into slices of at most `size`."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def contiguous(*tensors: Tensor | None) -> list[Any]:
    """Kernels assume dense rows. Only a strided tensor is copied, and None stays None."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
