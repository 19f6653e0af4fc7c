"""`step_logprobs` in Triton: the buffers and launches around `logprobs_kernels`.

Forward keeps logits in registers. Backward computes them again into one fixed-size tile and multiplies that
out, which needs neither atomics nor an fp32 copy of the head's gradient. Both take and return what
`logprobs_torch` does.
"""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from prm_kernels.ops import logprobs_kernels as kernels
from prm_kernels.ops.dispatch import interpreting
from prm_kernels.ops.layout import contiguous, spans

# Forward splits the vocabulary this many ways at most, so that a short batch still fills the GPU.
MAX_SPLITS = 32
# Backward's tile, 64 MiB at most.
TILE_TOKENS = 4096
TILE_VOCAB = 4096
# Every block size divides this, and this divides the tile's sides.
ALIGNMENT = 256

# A block's rows, columns and depth, warps, and pipeline stages, for operands of two and of four bytes.
# The first of each fits any GPU.
BLOCKS = {
    2: [(128, 128, 32, 8, 3), (128, 128, 64, 8, 3), (64, 128, 64, 8, 3)],
    4: [(64, 64, 16, 8, 3), (128, 64, 16, 8, 3)],
}
# For two-byte operands on an H100 or a B200. They need more shared memory than other GPUs have.
WIDE_BLOCKS = [(128, 256, 64, 8, 4)]
# A model's first batch of this many tokens times the candidates. A smaller one would mislead the choice.
TUNING_TOKENS = 512


def forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, targets: Tensor,
    offsets: Tensor, gain: float, cap: float | None,
) -> list[Tensor]:  # fmt: skip
    count, vocab = len(positions), len(weight)
    span = _aligned(triton.cdiv(vocab, MAX_SPLITS))
    splits = triton.cdiv(vocab, span)
    partial_lse, picked, lse, tokens, steps = (
        hidden.new_empty(size, dtype=torch.float32)
        for size in (count * splits, count, count, count, len(offsets) - 1)
    )
    partial = _tuned(kernels.partial_lse_kernel, _both_half(hidden, weight), count)
    with torch.cuda.device_of(hidden):
        partial[lambda meta: (triton.cdiv(count, meta["ROWS"]), splits)](
            *contiguous(hidden, weight, bias, positions, targets), partial_lse, picked, count, gain, cap,
            SPLITS=splits, SPAN=span, **_logit_constants(hidden, weight),
        )  # fmt: skip
        kernels.step_sum_kernel[(len(steps),)](
            partial_lse, picked, offsets.contiguous(), lse, tokens, steps,
            SPLITS=splits, BLOCK_SPLITS=triton.next_power_of_2(splits), ROWS=64,
        )  # fmt: skip
    return [tokens, steps, lse]


def backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, targets: Tensor,
    lse: Tensor, grad: Tensor, gain: float, cap: float | None,
    d_rows: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    hidden, weight, bias, positions, targets, grad = contiguous(
        hidden, weight, bias, positions, targets, grad
    )
    count, (vocab, width) = len(positions), weight.shape
    half = _both_half(hidden, weight)
    rows = None if d_weight is None else hidden.index_select(0, positions)
    # bf16 has fp32's range, but in fp16 small gradients would underflow.
    narrow = half and weight.dtype == torch.bfloat16
    shape = min(_aligned(count), TILE_TOKENS), min(_aligned(vocab), TILE_VOCAB)
    buffer = lse.new_empty(shape, dtype=torch.bfloat16 if narrow else torch.float32)
    # With a soft cap, a wide block no longer fits the registers.
    logit_grad = _tuned(kernels.logit_grad_kernel, half, count, wide=cap is None)

    with torch.cuda.device_of(hidden):
        for words in spans(vocab, TILE_VOCAB):
            d_head = None if d_weight is None else lse.new_zeros(words.stop - words.start, width)
            for part in spans(count, TILE_TOKENS):
                tile = buffer[: part.stop - part.start, : words.stop - words.start]
                logit_grad[_covering(*map(_aligned, tile.shape))](
                    hidden, weight, bias, positions[part], targets[part], lse[part], grad[part], buffer,
                    len(tile), words.start, gain, cap, STRIDE=shape[1], **_logit_constants(hidden, weight),
                )  # fmt: skip
                if d_rows is not None:
                    _add_product(d_rows[part], tile, weight[words], half, count)
                if d_head is not None and rows is not None:
                    _add_product(d_head, tile.T, rows[part], half, count)
                if d_bias is not None:
                    d_bias[words] += tile.sum(0, dtype=torch.float32)
            if d_weight is not None and d_head is not None:
                d_weight[words] = d_head


def _add_product(out: Tensor, tile: Tensor, right: Tensor, half: bool, count: int) -> None:
    narrow = tile.dtype == torch.bfloat16
    _tuned(kernels.add_product_kernel, narrow, count)[_covering(*out.shape)](
        out, tile, right, *tile.shape, STRIDE_M=tile.stride(0), STRIDE_K=tile.stride(1), H=out.shape[1],
        UPCAST=not narrow or interpreting(),
        PRECISION="tf32" if half and _has_tf32() else "ieee",  # TF32 holds fp16 values exactly
    )  # fmt: skip


def _logit_constants(hidden: Tensor, weight: Tensor) -> dict[str, Any]:
    # The interpreter multiplies bf16 as if it were integers.
    upcast = not _both_half(hidden, weight) or (hidden.dtype == torch.bfloat16 and interpreting())
    return {"V": weight.shape[0], "H": weight.shape[1], "UPCAST": upcast}


def _tuned(kernel: Any, half: bool, count: int, wide: bool = True) -> Any:
    blocks = BLOCKS[2 if half else 4]
    if count < TUNING_TOKENS or interpreting():
        return _autotuner(kernel, (blocks[0],))
    target = triton.runtime.driver.active.get_current_target()
    wide = wide and half and target.backend == "cuda" and target.arch // 10 in (9, 10)
    return _autotuner(kernel, (*blocks, *(WIDE_BLOCKS if wide else ())))


@functools.cache
def _autotuner(kernel: Any, blocks: tuple[tuple[int, ...], ...]) -> Any:
    """Keyed by the model's sizes and never by the batch's."""
    configs = [
        triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps, num_stages=stages)
        for rows, columns, depth, warps, stages in blocks
    ]
    restore = ["out"] if kernel is kernels.add_product_kernel else None
    return triton.autotune(configs, key=["V", "H", "STRIDE_M"], restore_value=restore)(kernel)


def _covering(height: int, width: int) -> Any:
    return lambda meta: (triton.cdiv(height, meta["ROWS"]), triton.cdiv(width, meta["COLUMNS"]))


def _has_tf32() -> bool:
    if interpreting():
        return True
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "cuda" or target.arch == "gfx942")


def _both_half(hidden: Tensor, weight: Tensor) -> bool:
    """Whether tensor cores can take the operands as they are. Mixed types are multiplied in fp32."""
    return hidden.dtype == weight.dtype != torch.float32


def _aligned(size: int) -> int:
    return triton.cdiv(size, ALIGNMENT) * ALIGNMENT
