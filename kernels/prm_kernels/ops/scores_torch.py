"""The PyTorch twin of `step_scores`. It holds only steps-by-hidden values, so autograd does the backward."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from prm_kernels.ops.layout import gather_fp32, segment_ids, segment_sums


def score_steps(
    hidden: Tensor, positions: Tensor, offsets: Tensor, targets: Tensor | None, loss_weights: Tensor | None,
    weight: Tensor, norm_weight: Tensor | None, bias: Tensor, shift: Tensor | None,
    eps: float, temperature: float, aggregate: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Logits, scores, rewards and the loss."""
    with torch.autocast(hidden.device.type, enabled=False):
        rows = gather_fp32(hidden, positions)
        if norm_weight is not None:
            rows = rows * torch.rsqrt(rows.square().mean(1, keepdim=True) + eps) * norm_weight.float()
        logits = (rows * weight.float()).sum(1) + bias.float()
        if shift is not None:
            logits = logits + shift.float()
        logits = logits / temperature
        loss = None if targets is None else _loss(logits, targets.detach().float(), loss_weights)
        return logits, logits.sigmoid(), _rewards(logits, offsets, aggregate), loss


def _loss(logits: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    if weights is not None:
        weights = weights.detach().float()
        logits, targets = (values.masked_fill(weights == 0, 0.0) for values in (logits, targets))
    return F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")


def _rewards(logits: Tensor, offsets: Tensor, aggregate: str) -> Tensor:
    counts = offsets.diff()
    if aggregate == "min":
        # Logits are compared, since scores that round to 1 would tie.
        start = logits.new_full(counts.shape, math.inf)
        rewards = start.scatter_reduce(0, segment_ids(offsets, len(logits)), logits, "amin").sigmoid()
    elif aggregate == "product":
        rewards = segment_sums(F.logsigmoid(logits), offsets).exp()
    elif aggregate == "mean":
        rewards = segment_sums(logits.sigmoid(), offsets) / counts.clamp(min=1)
    else:
        # The pad gives a leading empty trace something to read.
        rewards = F.pad(logits, (1, 0)).index_select(0, offsets[1:]).sigmoid()
    return rewards.masked_fill(counts == 0, math.nan)
