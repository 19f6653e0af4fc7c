"""`step_scores` in Triton: the buffers and launches around `scores_kernels`."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from prm_kernels.ops import scores_kernels as kernels
from prm_kernels.ops.layout import contiguous, scatter_rows
from prm_kernels.ops.opaque import opaque


def _outputs(
    hidden: Tensor, positions: Tensor, offsets: Tensor, targets: Tensor | None, *_: Any
) -> list[Tensor]:
    """Logits, scores, rewards, losses, and each trace's summary and count of ties."""
    steps, traces = positions.shape[0], offsets.shape[0] - 1
    sizes = steps, steps, traces, 0 if targets is None else steps, traces, traces
    return [hidden.new_empty(size, dtype=torch.float32) for size in sizes]


@opaque("step_scores", _outputs)
def _forward(
    hidden: Tensor, positions: Tensor, offsets: Tensor, targets: Tensor | None, loss_weights: Tensor | None,
    weight: Tensor, norm_weight: Tensor | None, bias: Tensor, shift: Tensor | None,
    eps: float, temperature: float, aggregate: str,
) -> list[Tensor]:  # fmt: skip
    outputs = _outputs(hidden, positions, offsets, targets)
    with torch.cuda.device_of(hidden):
        kernels.score_kernel[(len(offsets) - 1,)](
            *contiguous(hidden, weight, bias, norm_weight, shift, positions, offsets, targets, loss_weights),
            *outputs, eps, temperature, **_constants(hidden, aggregate),
        )  # fmt: skip
    return outputs


def _gradients(hidden: Tensor, positions: Tensor, offsets: Tensor, *_: Any) -> list[Tensor]:
    """Of each step's row, each trace's head and each step's shift."""
    steps, traces, width = positions.shape[0], offsets.shape[0] - 1, hidden.shape[1]
    return [
        hidden.new_empty(size, dtype=torch.float32) for size in ((steps, width), (traces, width), (steps,))
    ]


@opaque("step_scores_backward", _gradients)
def _backward(
    hidden: Tensor, positions: Tensor, offsets: Tensor, targets: Tensor | None, loss_weights: Tensor | None,
    weight: Tensor, norm_weight: Tensor | None, results: list[Tensor], grads: list[Tensor],
    eps: float, temperature: float, aggregate: str,
) -> list[Tensor]:  # fmt: skip
    gradients = _gradients(hidden, positions, offsets)
    with torch.cuda.device_of(hidden):
        kernels.score_grad_kernel[(len(offsets) - 1,)](
            *contiguous(hidden, weight, norm_weight, positions, offsets, targets, loss_weights),
            *contiguous(*results, *grads), *gradients, eps, temperature, **_constants(hidden, aggregate),
        )  # fmt: skip
    return gradients


def _constants(hidden: Tensor, aggregate: str) -> dict[str, Any]:
    block = triton.next_power_of_2(max(hidden.shape[1], 32))
    warps = min(max(block // 512, 1), 16)  # 16 values a thread, so a row stays in registers
    return {"AGGREGATE": aggregate, "H": hidden.shape[1], "BLOCK": block, "num_warps": warps}


class _ScoreSteps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, norm_weight: Tensor | None,
        shift: Tensor | None, positions: Tensor, offsets: Tensor, targets: Tensor | None,
        loss_weights: Tensor | None, eps: float, temperature: float, aggregate: str,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
        inputs = hidden, positions, offsets, targets, loss_weights, weight, norm_weight
        ctx.settings = eps, temperature, aggregate
        logits, scores, rewards, losses, summaries, ties = _forward(*inputs, bias, shift, *ctx.settings)
        # ZeRO-3 empties and refills a parameter in place, so save it and not a view or a copy of it.
        ctx.save_for_backward(*inputs, logits, summaries, ties)
        ctx.shifted = shift is not None
        return logits, scores, rewards, losses

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_logits: Tensor, d_scores: Tensor, d_rewards: Tensor, d_losses: Tensor
    ) -> tuple[Tensor | None, ...]:
        hidden, positions, offsets, targets, loss_weights, weight, norm_weight, *results = ctx.saved_tensors
        d_rows, d_heads, d_shift = _backward(
            hidden, positions, offsets, targets, loss_weights, weight, norm_weight,
            results, [d_logits, d_scores, d_rewards, d_losses], *ctx.settings,
        )  # fmt: skip
        # The kernel's head is `weight * norm_weight`.
        d_head = d_heads.sum(0)
        return (
            scatter_rows(d_rows, positions, hidden) if ctx.needs_input_grad[0] else None,
            d_head if norm_weight is None else d_head * norm_weight,
            d_shift.sum(0, keepdim=True),
            None if norm_weight is None else d_head * weight,
            d_shift if ctx.shifted else None,
            *[None] * 7,
        )


def score_steps(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Takes and returns what `scores_torch.score_steps` does."""
    return _ScoreSteps.apply(*args)
