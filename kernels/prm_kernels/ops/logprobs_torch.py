"""The PyTorch twin of `step_logprobs`: one tile of logits at a time, computed again in backward."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prm_kernels.ops.layout import scatter_rows, segment_sums, spans

# 8 MiB of logits. Tiling the vocabulary too avoids an fp32 copy of a half-precision head.
TILE_TOKENS = 1024
TILE_VOCAB = 2048


def sum_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor,
    targets: Tensor,
    offsets: Tensor,
    gain: float,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Token and step log-probabilities, for logits `gain * x` or `cap * tanh(gain * x)`."""
    tokens = _TokenLogprobs.apply(hidden, weight, bias, positions, targets, gain, cap)
    return tokens, segment_sums(tokens, offsets)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        positions: Tensor,
        targets: Tensor,
        gain: float,
        cap: float | None,
    ) -> Tensor:
        rows = hidden.index_select(0, positions).float()
        picked = rows.new_zeros(len(rows))
        lse = rows.new_full((len(rows),), -math.inf)
        for words in spans(len(weight), TILE_VOCAB):
            head, head_bias = weight[words].float(), None if bias is None else bias[words].float()
            columns, inside = _locate(targets, words)
            for part in spans(len(rows), TILE_TOKENS):
                logits = _logits(rows[part], head, head_bias, gain, cap)
                picked[part] += logits.gather(1, columns[part]).where(inside[part], 0.0).squeeze(1)
                lse[part] = torch.logaddexp(lse[part], logits.logsumexp(1))
        # ZeRO-3 empties and refills a parameter in place, so save it and not a view or a copy of it.
        ctx.save_for_backward(hidden, weight, bias, positions, targets, lse)
        ctx.gain, ctx.cap = gain, cap
        return picked - lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, positions, targets, lse = ctx.saved_tensors
        gain, cap = ctx.gain, ctx.cap
        rows = hidden.index_select(0, positions).float()
        d_rows = torch.zeros_like(rows) if ctx.needs_input_grad[0] else None
        d_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        d_bias = rows.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        factor = grad[:, None] * (-gain if cap is None else -gain * cap)

        with torch.autocast(hidden.device.type, enabled=False):
            for words in spans(len(weight), TILE_VOCAB):
                head, head_bias = weight[words].float(), None if bias is None else bias[words].float()
                columns, inside = _locate(targets, words)
                d_head = None if d_weight is None else torch.zeros_like(head)
                for part in spans(len(rows), TILE_TOKENS):
                    logits = _logits(rows[part], head, head_bias, gain, cap)
                    slope = None if cap is None else 1 - (logits / cap).square_()
                    tile = logits.sub_(lse[part, None]).exp_()
                    tile.scatter_add_(1, columns[part], -inside[part].float()).mul_(factor[part])
                    if slope is not None:
                        tile.mul_(slope)
                    if d_rows is not None:
                        d_rows[part].addmm_(tile, head)
                    if d_head is not None:
                        d_head.addmm_(tile.T, rows[part])
                    if d_bias is not None:
                        d_bias[words] += tile.sum(0)
                if d_weight is not None:
                    d_weight[words] = d_head

        d_hidden = None if d_rows is None else scatter_rows(d_rows, positions, hidden)
        return d_hidden, d_weight, d_bias, None, None, None, None


def _logits(rows: Tensor, head: Tensor, bias: Tensor | None, gain: float, cap: float | None) -> Tensor:
    logits = torch.nn.functional.linear(rows, head, bias)
    if gain != 1:
        logits.mul_(gain)
    return logits if cap is None else logits.tanh_().mul_(cap)


def _locate(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, clamped, and whether the tile holds it. Both are [N, 1]."""
    columns = targets[:, None] - words.start
    clamped = columns.clamp(0, words.stop - words.start - 1)
    return clamped, clamped == columns
