"""`step_scores`: from hidden states to step scores, trace rewards and the PRM loss."""

from typing import Literal, NamedTuple, get_args

from torch import Tensor

from prm_kernels.ops import checks
from prm_kernels.ops.dispatch import Backend, choose_backend

Aggregate = Literal["min", "product", "last", "mean"]


class StepScores(NamedTuple):
    """All fp32 and all differentiable."""

    logits: Tensor  # [S]
    scores: Tensor  # [S], the sigmoid of the logits
    rewards: Tensor  # [B], NaN for a trace with no steps
    loss: Tensor | None  # a scalar; None without targets


def step_scores(
    hidden: Tensor,
    positions: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    shift: Tensor | None = None,
    temperature: float = 1.0,
    aggregate: Aggregate = "min",
    targets: Tensor | None = None,
    loss_weights: Tensor | None = None,
    backend: Backend = "auto",
    check_values: bool = True,
) -> StepScores:
    """Score S steps of B traces: `logit = (weight . norm(hidden[position]) + bias + shift) / temperature`.

    Args:
        hidden: [T, H] hidden states.
        positions: [S] int64, the row of `hidden` that each step reads. Rows may repeat.
        offsets: [B + 1] int64, from 0 to S. Trace `b` owns steps `offsets[b]:offsets[b + 1]`.
        weight: [H].
        bias: [1].
        norm_weight: [H], the gain of an RMSNorm with `eps`. Without it nothing is normalised.
        shift: [S], added to each step's logit.
        aggregate: How a trace's scores become its reward. A trace with no steps gets NaN.
        targets: [S] in [0, 1]. The loss is the weighted sum (not the mean) of binary cross-entropies.
        loss_weights: [S], ones by default. Weight 0 masks a step, whatever its target holds.
        check_values: Checking indices and targets waits for the GPU. Unchecked, a bad index is undefined.
    """
    device = hidden.device
    checks.check_tensor("hidden", hidden, ("T", "H"), device)
    checks.check_tensor("positions", positions, ("S",), device, checks.INDICES)
    checks.check_tensor("offsets", offsets, ("B + 1",), device, checks.INDICES)
    checks.check_tensor("weight", weight, hidden.shape[1:], device)
    checks.check_tensor("bias", bias, (1,), device)
    checks.check_tensor("norm_weight", norm_weight, hidden.shape[1:], device)
    for name, tensor in (("shift", shift), ("targets", targets), ("loss_weights", loss_weights)):
        checks.check_tensor(name, tensor, positions.shape, device)
    checks.check_positive("temperature", temperature)
    checks.check_positive("eps", eps)
    if aggregate not in get_args(Aggregate):
        raise ValueError(f"aggregate must be one of {get_args(Aggregate)}, got {aggregate!r}")
    if targets is None and loss_weights is not None:
        raise ValueError("loss_weights needs targets")

    if check_values:
        conditions = [
            checks.indexes("positions", positions, "hidden", hidden),
            checks.partitions(offsets, len(positions)),
        ]
        if targets is not None:
            valid = (targets >= 0) & (targets <= 1)
            valid = (valid if loss_weights is None else valid | (loss_weights == 0)).all()
            conditions.append(("targets must lie in [0, 1]; give an unlabelled step loss weight 0", valid))
        positions = checks.check_values(positions, *conditions)

    if choose_backend(backend, device, "step_scores", hidden.dtype) == "triton":
        from prm_kernels.ops.scores_triton import score_steps
    else:
        from prm_kernels.ops.scores_torch import score_steps

    inputs = hidden, positions, offsets, targets, loss_weights, weight, norm_weight, bias, shift
    return StepScores(*score_steps(*inputs, float(eps), float(temperature), aggregate))
