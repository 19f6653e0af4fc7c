"""`step_logprobs`: token and step log-probabilities without a tokens-by-vocabulary tensor."""

from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prm_kernels.ops import checks
from prm_kernels.ops.dispatch import Backend, choose_backend
from prm_kernels.ops.layout import scatter_rows, segment_ids
from prm_kernels.ops.opaque import opaque


class StepLogprobs(NamedTuple):
    """Both fp32 and both differentiable."""

    tokens: Tensor  # [N]
    steps: Tensor  # [S], 0 for a step with no tokens


def step_logprobs(
    hidden: Tensor,
    weight: Tensor,
    positions: Tensor,
    targets: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    backend: Backend = "auto",
    check_values: bool = True,
) -> StepLogprobs:
    """The log-probabilities of N tokens, and their sums over S steps.

        z = (hidden[positions] @ weight.T + bias) * scale
        z = softcap * tanh(z / softcap)    # if softcap is given
        tokens = log_softmax(z / temperature)[targets]

    Args:
        hidden: [T, H] hidden states.
        weight: [V, H], the language-model head.
        positions: [N] int64, the row of `hidden` that predicts each token. Rows may repeat.
        targets: [N] int64 token ids.
        offsets: [S + 1] int64, from 0 to N. Step `s` owns tokens `offsets[s]:offsets[s + 1]`.
        bias: [V].
        check_values: Checking the indices waits for the GPU. Unchecked, a bad index is undefined.
    """
    device = hidden.device
    checks.check_tensor("hidden", hidden, ("T", "H"), device)
    checks.check_tensor("weight", weight, ("V", hidden.shape[1]), device)
    checks.check_tensor("positions", positions, ("N",), device, checks.INDICES)
    checks.check_tensor("targets", targets, (len(positions),), device, checks.INDICES)
    checks.check_tensor("offsets", offsets, ("S + 1",), device, checks.INDICES)
    checks.check_tensor("bias", bias, (len(weight),), device)
    for name, value in (("scale", scale), ("softcap", softcap), ("temperature", temperature)):
        checks.check_positive(name, value)
    if check_values:
        positions = checks.check_values(
            positions,
            checks.indexes("positions", positions, "hidden", hidden),
            checks.indexes("targets", targets, "weight", weight),
            checks.partitions(offsets, len(positions)),
        )

    # Three settings fold into two: logits are `gain * x`, or `cap * tanh(gain * x)` under a soft cap.
    gain, cap = (scale / temperature, None) if softcap is None else (scale / softcap, softcap / temperature)
    chosen = choose_backend(backend, device, "step_logprobs", hidden.dtype)
    return StepLogprobs(
        *_SumLogprobs.apply(hidden, weight, bias, positions, targets, offsets, gain, cap, chosen)
    )


class _SumLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, targets: Tensor,
        offsets: Tensor, gain: float, cap: float | None, backend: str,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.settings = gain, cap, backend
        tokens, steps, lse = _forward(hidden, weight, bias, positions, targets, offsets, gain, cap, backend)
        # ZeRO-3 empties and refills a parameter in place, so save it and not a view or a copy of it.
        ctx.save_for_backward(hidden, weight, bias, positions, targets, offsets, lse)
        return tokens, steps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_tokens: Tensor, d_steps: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, positions, targets, offsets, lse = ctx.saved_tensors
        if not weight.numel():  # the gradients would silently be zero
            raise RuntimeError(
                "ZeRO-3 has not gathered the weight for the backward pass. Make your module return its "
                "results in a tuple or a dict."
            )
        wanted = list(ctx.needs_input_grad[:3])
        grad = d_tokens + d_steps[segment_ids(offsets, len(positions))]
        d_rows, d_weight, d_bias = _backward(
            hidden, weight, wanted, bias, positions, targets, lse, grad, *ctx.settings
        )
        return (
            scatter_rows(d_rows, positions, hidden) if wanted[0] else None,
            d_weight if wanted[1] else None,
            d_bias if wanted[2] else None,
            *[None] * 6,
        )


def _outputs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, targets: Tensor,
    offsets: Tensor, *_: Any,
) -> list[Tensor]:  # fmt: skip
    """Each token's log-probability, each step's, and each token's log-sum-exp."""
    tokens, steps = positions.shape[0], offsets.shape[0] - 1
    return [hidden.new_empty(size, dtype=torch.float32) for size in (tokens, steps, tokens)]


@opaque("step_logprobs", _outputs)
def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, targets: Tensor,
    offsets: Tensor, gain: float, cap: float | None, backend: str,
) -> list[Tensor]:  # fmt: skip
    with torch.autocast(hidden.device.type, enabled=False):
        return _module(backend).forward(hidden, weight, bias, positions, targets, offsets, gain, cap)


def _gradients(
    hidden: Tensor, weight: Tensor, wanted: list[bool], bias: Tensor | None, positions: Tensor, *_: Any
) -> list[Tensor]:
    """Of each token's row, the head and the bias. One that is not wanted is empty."""
    return [
        hidden.new_zeros((positions.shape[0] if wanted[0] else 0, hidden.shape[1]), dtype=torch.float32),
        weight.new_empty(weight.shape if wanted[1] else (0,)),
        hidden.new_zeros(weight.shape[0] if wanted[2] else 0, dtype=torch.float32),
    ]


@opaque("step_logprobs_backward", _gradients)
def _backward(
    hidden: Tensor, weight: Tensor, wanted: list[bool], bias: Tensor | None, positions: Tensor,
    targets: Tensor, lse: Tensor, grad: Tensor, gain: float, cap: float | None, backend: str,
) -> list[Tensor]:  # fmt: skip
    gradients = _gradients(hidden, weight, wanted, bias, positions)
    to_fill = [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]
    with torch.autocast(hidden.device.type, enabled=False):
        _module(backend).backward(hidden, weight, bias, positions, targets, lse, grad, gain, cap, *to_fill)
    return gradients


def _module(backend: str) -> ModuleType:
    return import_module(f"prm_kernels.ops.logprobs_{backend}")
