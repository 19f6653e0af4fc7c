"""`step_logprobs`: token and step log-probabilities without a tokens-by-vocabulary tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from prm_kernels.ops import checks
from prm_kernels.ops.dispatch import Backend, choose_backend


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
    checks.check_values(
        checks.indexes("positions", positions, len(hidden)),
        checks.indexes("targets", targets, len(weight)),
        checks.partitions(offsets, len(positions)),
    )

    if choose_backend(backend, device) == "triton":
        from prm_kernels.ops.logprobs_triton import sum_logprobs
    else:
        from prm_kernels.ops.logprobs_torch import sum_logprobs

    # Three settings fold into two: logits are `gain * x`, or `cap * tanh(gain * x)` under a soft cap.
    gain, cap = (scale / temperature, None) if softcap is None else (scale / softcap, softcap / temperature)
    with torch.autocast(device.type, enabled=False):
        return StepLogprobs(*sum_logprobs(hidden, weight, bias, positions, targets, offsets, gain, cap))
