"""`step_logprobs` in Triton: the buffers and launches around `logprobs_kernels`.

Forward keeps logits in registers. Backward computes them again into one fixed-size tile and multiplies that
out, which needs neither atomics nor an fp32 copy of the head's gradient.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from prm_kernels.ops import logprobs_kernels as kernels
from prm_kernels.ops.dispatch import interpreting
from prm_kernels.ops.layout import contiguous, scatter_rows, segment_ids, spans

# Forward splits the vocabulary this many ways at most, so that a short batch still fills the GPU.
MAX_SPLITS = 32
# Backward's tile, 64 MiB at most. Both are multiples of every block size.
TILE_TOKENS = 4096
TILE_VOCAB = 4096


class _SumLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        positions: Tensor,
        targets: Tensor,
        offsets: Tensor,
        gain: float,
        cap: float | None,
    ) -> tuple[Tensor, Tensor]:
        count, vocab = len(positions), len(weight)
        settings = _logit_settings(hidden, weight, gain, cap)
        span = _round_up(triton.cdiv(vocab, MAX_SPLITS), settings["BLOCK_V"])
        splits = triton.cdiv(vocab, span)
        partial_lse, picked, lse, tokens, steps = (
            hidden.new_empty(size, dtype=torch.float32)
            for size in (count * splits, count, count, count, len(offsets) - 1)
        )
        with torch.cuda.device_of(hidden):
            kernels.partial_lse_kernel[triton.cdiv(count, settings["BLOCK_N"]), splits](
                *contiguous(hidden, weight, bias, positions, targets), partial_lse, picked, count,
                SPLITS=splits, SPAN=span, **settings,
            )  # fmt: skip
            kernels.step_sum_kernel[(len(steps),)](
                partial_lse, picked, offsets.contiguous(), lse, tokens, steps,
                SPLITS=splits, BLOCK_SPLITS=triton.next_power_of_2(splits), BLOCK_N=64,
            )  # fmt: skip
        # ZeRO-3 empties and refills a parameter in place, so save it and not a view or a copy of it.
        ctx.save_for_backward(hidden, weight, bias, positions, targets, offsets, lse)
        ctx.settings = settings
        return tokens, steps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_tokens: Tensor, d_steps: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, positions, targets, offsets, lse = contiguous(*ctx.saved_tensors)
        settings = ctx.settings
        count, (vocab, width) = len(positions), weight.shape
        block_n, block_v = settings["BLOCK_N"], settings["BLOCK_V"]
        grad = d_tokens + d_steps[segment_ids(offsets, count)]

        d_rows = lse.new_zeros(count, width) if ctx.needs_input_grad[0] else None
        d_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        d_bias = lse.new_zeros(vocab) if ctx.needs_input_grad[2] else None
        rows = None if d_weight is None else hidden.index_select(0, positions)
        buffer = lse.new_empty(
            min(_round_up(count, block_n), TILE_TOKENS), min(_round_up(vocab, block_v), TILE_VOCAB)
        )
        half = _both_half(hidden, weight)

        with torch.cuda.device_of(hidden):
            for words in spans(vocab, TILE_VOCAB):
                d_head = None if d_weight is None else lse.new_zeros(words.stop - words.start, width)
                for part in spans(count, TILE_TOKENS):
                    tile = buffer[: part.stop - part.start, : words.stop - words.start]
                    grid = triton.cdiv(tile.shape[0], block_n), triton.cdiv(tile.shape[1], block_v)
                    kernels.logit_grad_kernel[grid](
                        hidden, weight, bias, positions[part], targets[part], lse[part], grad[part],
                        buffer, len(tile), words.start, STRIDE=buffer.shape[1], **settings,
                    )  # fmt: skip
                    if d_rows is not None:
                        _add_product(d_rows[part], tile, weight[words], half)
                    if d_head is not None and rows is not None:
                        _add_product(d_head, tile.T, rows[part], half)
                    if d_bias is not None:
                        d_bias[words] += tile.sum(0)
                if d_weight is not None:
                    d_weight[words] = d_head

        d_hidden = None if d_rows is None else scatter_rows(d_rows, positions, hidden)
        return d_hidden, d_weight, d_bias, None, None, None, None, None


# Takes and returns what `logprobs_torch.sum_logprobs` does.
sum_logprobs = _SumLogprobs.apply


def _logit_settings(hidden: Tensor, weight: Tensor, gain: float, cap: float | None) -> dict[str, Any]:
    """Shared by forward and backward, which must compute the very same logits."""
    half = _both_half(hidden, weight)
    return {
        "gain": gain,
        "cap": cap,
        "V": weight.shape[0],
        "H": weight.shape[1],
        "BLOCK_N": 128 if half else 64,
        "BLOCK_V": 128 if half else 64,
        "BLOCK_H": 32 if half else 16,
        # The interpreter multiplies bf16 as if it were integers.
        "UPCAST": not half or (hidden.dtype == torch.bfloat16 and interpreting()),
        "num_warps": 8,
        "num_stages": 3,
    }


def _add_product(out: Tensor, tile: Tensor, right: Tensor, half: bool) -> None:
    (height, depth), width = tile.shape, out.shape[1]
    # The tile is read without a mask, so block_m and block_k must divide the blocks it was written in.
    block_m, block_k, block_h = (128, 32, 128) if half else (64, 16, 64)
    # The tile stays fp32, where small gradients cannot underflow. TF32 holds half-precision values exactly.
    precision = "tf32" if half else "ieee"
    kernels.add_product_kernel[triton.cdiv(height, block_m), triton.cdiv(width, block_h)](
        out, tile, right, height, depth, STRIDE_M=tile.stride(0), STRIDE_K=tile.stride(1), H=width,
        BLOCK_M=block_m, BLOCK_K=block_k, BLOCK_H=block_h, PRECISION=precision, num_warps=8, num_stages=3,
    )  # fmt: skip


def _both_half(hidden: Tensor, weight: Tensor) -> bool:
    """Whether tensor cores can take the operands as they are. Mixed types are multiplied in fp32."""
    return hidden.dtype == weight.dtype != torch.float32


def _round_up(size: int, multiple: int) -> int:
    return triton.cdiv(size, multiple) * multiple
