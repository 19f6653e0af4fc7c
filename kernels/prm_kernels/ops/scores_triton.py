"""`step_scores` in Triton: the buffers and launches around `scores_kernels`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prm_kernels.ops import scores_kernels as kernels
from prm_kernels.ops.layout import contiguous, segment_ids
from prm_kernels.ops.opaque import opaque

# Of the head's gradient, for one program.
COLUMNS = 32
# Steps that are searched at once for those that share a row.
SEARCH = 512


def _outputs(hidden: Tensor, positions: Tensor, offsets: Tensor, *_: Any) -> list[Tensor]:
    """Logits, scores, rewards, slopes, the rows' inverse RMS, and each trace's loss."""
    steps, traces = positions.shape[0], offsets.shape[0] - 1
    sizes = steps, steps, traces, steps, steps, traces
    return [hidden.new_empty(size, dtype=torch.float32) for size in sizes]


@opaque("step_scores", _outputs)
def _forward(
    hidden: Tensor, positions: Tensor, offsets: Tensor, targets: Tensor | None, loss_weights: Tensor | None,
    weight: Tensor, norm_weight: Tensor | None, bias: Tensor, shift: Tensor | None,
    eps: float, temperature: float, aggregate: str,
) -> list[Tensor]:  # fmt: skip
    outputs = _outputs(hidden, positions, offsets)
    with torch.cuda.device_of(hidden):
        kernels.score_kernel[(offsets.shape[0] - 1,)](
            *contiguous(hidden, positions, offsets, targets, loss_weights, weight, norm_weight, bias, shift),
            *outputs, eps, temperature, aggregate, **_sizes(hidden),
        )  # fmt: skip
    return outputs


def _gradients(
    hidden: Tensor, positions: Tensor, weight: Tensor, norm_weight: Tensor | None, bias: Tensor,
    frozen: bool, *_: Any,
) -> list[Tensor]:  # fmt: skip
    """Of the states (empty if they are frozen), the weight, the norm's weight, the bias and the shift."""
    return [
        hidden.new_zeros(0 if frozen else hidden.shape),
        weight.new_empty(hidden.shape[1]),
        (weight if norm_weight is None else norm_weight).new_empty(hidden.shape[1]),
        bias.new_empty(1),
        hidden.new_empty(positions.shape[0], dtype=torch.float32),
    ]


@opaque("step_scores_backward", _gradients)
def _backward(
    hidden: Tensor, positions: Tensor, weight: Tensor, norm_weight: Tensor | None, bias: Tensor,
    frozen: bool, targets: Tensor | None, loss_weights: Tensor | None, results: list[Tensor],
    grads: list[Tensor | None], temperature: float,
) -> list[Tensor]:  # fmt: skip
    gradients, steps = _gradients(hidden, positions, weight, norm_weight, bias, frozen), positions.shape[0]
    with torch.cuda.device_of(hidden):
        kernels.score_grad_kernel[(hidden.shape[1] // COLUMNS + 1 + (0 if frozen else steps),)](
            *contiguous(hidden, positions, targets, loss_weights, weight, norm_weight, *results, *grads),
            *gradients, steps, temperature, COLUMNS=COLUMNS, SEARCH=SEARCH, **_sizes(hidden),
        )  # fmt: skip
    return gradients


def _sizes(hidden: Tensor) -> dict[str, int]:
    width = hidden.shape[1]
    block = 1 << max(width - 1, 31).bit_length()
    warps = min(max(block // 512, 4), 16)  # 16 values a thread, so a row stays in registers
    return {"H": width, "BLOCK": block, "num_warps": warps}


class _ScoreSteps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, positions: Tensor, offsets: Tensor, targets: Tensor | None,
        loss_weights: Tensor | None, weight: Tensor, norm_weight: Tensor | None, bias: Tensor,
        shift: Tensor | None, eps: float, temperature: float, aggregate: str,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
        inputs = hidden, positions, offsets, targets, loss_weights, weight, norm_weight, bias
        logits, scores, rewards, *notes, losses = _forward(*inputs, shift, eps, temperature, aggregate)
        # ZeRO-3 empties and refills a parameter in place, so save it and not a view or a copy of it.
        ctx.save_for_backward(*inputs, logits, *notes)
        ctx.temperature, ctx.shifted = temperature, shift is not None
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # each tensor of zeros would be a launch
        return logits, scores, rewards, None if targets is None else losses.sum()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_logits: Tensor | None, d_scores: Tensor | None, d_rewards: Tensor | None,
        d_loss: Tensor | None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        hidden, positions, offsets, targets, loss_weights, weight, norm_weight, bias, *results = (
            ctx.saved_tensors
        )
        frozen = not ctx.needs_input_grad[0]
        if d_rewards is not None:
            d_rewards = d_rewards[segment_ids(offsets, positions.shape[0])]
        d_hidden, d_weight, d_norm_weight, d_bias, d_shift = _backward(
            hidden, positions, weight, norm_weight, bias, frozen, targets, loss_weights,
            results, [d_logits, d_scores, d_rewards, d_loss], ctx.temperature,
        )  # fmt: skip
        return (
            None if frozen else d_hidden,
            *[None] * 4,
            d_weight,
            None if norm_weight is None else d_norm_weight,
            d_bias,
            d_shift if ctx.shifted else None,
            *[None] * 3,
        )


def score_steps(
    hidden: Tensor, positions: Tensor, offsets: Tensor, targets: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Takes and returns what `scores_torch.score_steps` does."""
    if torch.is_grad_enabled():
        return _ScoreSteps.apply(hidden, positions, offsets, targets, *rest)
    logits, scores, rewards, *_, losses = _forward(hidden, positions, offsets, targets, *rest)
    return logits, scores, rewards, None if targets is None else losses.sum()
