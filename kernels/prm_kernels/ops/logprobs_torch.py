"""The PyTorch twin of `step_logprobs`: one tile of logits at a time, computed again in backward."""

import math

import torch
from torch import Tensor

from prm_kernels.hardware import mkl_is_held_back, onednn_product
from prm_kernels.ops.layout import segment_sums, spans

# 8 MiB of logits. Tiling the vocabulary too avoids an fp32 copy of a half-precision head.
TILE_TOKENS = 1024
TILE_VOCAB = 2048
LARGE_TILE = 2**18  # weights, from which oneDNN repays the cost of a call


def forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, targets: Tensor,
    offsets: Tensor, gain: float, cap: float | None,
) -> list[Tensor]:  # fmt: skip
    """Token and step log-probabilities and the log-sum-exp, of `gain * x` or `cap * tanh(gain * x)`."""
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
    tokens = picked - lse
    return [tokens, segment_sums(tokens, offsets), lse]


def backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, targets: Tensor,
    lse: Tensor, grad: Tensor, gain: float, cap: float | None,
    d_rows: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    """Add to `d_rows` and `d_bias`, and fill `d_weight`, for the tokens' gradient `grad`."""
    rows = hidden.index_select(0, positions).float()
    factor = grad[:, None] * (-gain if cap is None else -gain * cap)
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
                d_rows[part] += _linear(tile, head.T)
            if d_head is not None:
                d_head += _linear(tile.T, rows[part].T)
            if d_bias is not None:
                d_bias[words] += tile.sum(0)
        if d_weight is not None and d_head is not None:
            d_weight[words] = d_head


def _logits(rows: Tensor, head: Tensor, bias: Tensor | None, gain: float, cap: float | None) -> Tensor:
    logits = _linear(rows, head, bias)
    if gain != 1:
        logits.mul_(gain)
    return logits if cap is None else logits.tanh_().mul_(cap)


def _linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.device.type == "cpu" and right.numel() >= LARGE_TILE and mkl_is_held_back():
        return onednn_product(left, right, bias)
    return torch.nn.functional.linear(left, right, bias)


def _locate(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, clamped, and whether the tile holds it. Both are [N, 1]."""
    columns = targets[:, None] - words.start
    clamped = columns.clamp(0, words.stop - words.start - 1)
    return clamped, clamped == columns
