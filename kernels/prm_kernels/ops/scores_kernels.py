# mypy: allow-untyped-defs, allow-incomplete-defs
"""The Triton kernels of `step_scores`: one program a trace, each row held whole in registers."""

import triton
import triton.language as tl

# These may be slices that start anywhere; specialising on their alignment would compile once per batch.
_UNALIGNED = ["positions", "offsets", "shift", "targets", "loss_weights"]
_UNALIGNED_GRADS = ["d_logits", "d_scores", "d_rewards", "d_losses"]


@triton.jit
def _log_sigmoid(x):
    return tl.where(x > 0, 0.0, x) - tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _sigmoid(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x >= 0, 1.0, small) / (1 + small)


@triton.jit
def _load_row(start, H: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    return tl.load(start + columns, mask=columns < H, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def score_kernel(
    hidden, weight, bias, norm_weight, shift, positions, offsets, targets, loss_weights,
    logits, scores, rewards, losses, summaries, tie_counts, eps, temperature,
    AGGREGATE: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    trace = tl.program_id(0).to(tl.int64)
    first, end = tl.load(offsets + trace), tl.load(offsets + trace + 1)
    head = _load_row(weight, H, BLOCK)
    if norm_weight is not None:
        head *= _load_row(norm_weight, H, BLOCK)
    head_bias = tl.load(bias).to(tl.float32)

    # The least logit, the sum of log-scores, the sum of scores or the last logit.
    summary = tl.full((), float("inf") if AGGREGATE == "min" else 0.0, tl.float32)
    ties = tl.zeros((), tl.float32)
    for step in range(first, end):
        row = _load_row(hidden + tl.load(positions + step) * H, H, BLOCK)
        logit = tl.sum(row * head)
        if norm_weight is not None:
            logit *= tl.rsqrt(tl.sum(row * row) / H + eps)
        logit += head_bias
        if shift is not None:
            logit += tl.load(shift + step).to(tl.float32)
        logit /= temperature
        score = _sigmoid(logit)
        tl.store(logits + step, logit)
        tl.store(scores + step, score)

        if targets is not None:
            target, importance = tl.load(targets + step), tl.load(loss_weights + step)
            entropy = -target * _log_sigmoid(logit) - (1 - target) * _log_sigmoid(-logit)
            tl.store(losses + step, tl.where(importance == 0, 0.0, importance * entropy))

        if AGGREGATE == "min":
            ties = tl.where(logit < summary, 1.0, ties + (logit == summary).to(tl.float32))
            summary = tl.minimum(summary, logit, propagate_nan=tl.PropagateNan.ALL)
        elif AGGREGATE == "product":
            summary += _log_sigmoid(logit)
        elif AGGREGATE == "mean":
            summary += score
        else:
            summary = logit

    if AGGREGATE == "product":
        reward = tl.exp(summary)
    elif AGGREGATE == "mean":
        reward = summary / tl.maximum(end - first, 1).to(tl.float32)
    else:
        reward = _sigmoid(summary)
    tl.store(rewards + trace, tl.where(end > first, reward, float("nan")))
    tl.store(summaries + trace, summary)
    tl.store(tie_counts + trace, ties)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED + _UNALIGNED_GRADS)
def score_grad_kernel(
    hidden, weight, norm_weight, positions, offsets, targets, loss_weights, logits, summaries, tie_counts,
    d_logits, d_scores, d_rewards, d_losses, d_rows, d_heads, d_shift, eps, temperature,
    AGGREGATE: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    trace = tl.program_id(0).to(tl.int64)
    first, end = tl.load(offsets + trace), tl.load(offsets + trace + 1)
    summary, d_reward = tl.load(summaries + trace), tl.load(d_rewards + trace)
    columns = tl.arange(0, BLOCK)
    head = _load_row(weight, H, BLOCK)
    if norm_weight is not None:
        head *= _load_row(norm_weight, H, BLOCK)

    d_head = tl.zeros((BLOCK,), tl.float32)
    for step in range(first, end):
        logit = tl.load(logits + step)
        score, rest = _sigmoid(logit), _sigmoid(-logit)
        if AGGREGATE == "min":
            # Tied steps share the gradient, as in `torch.amin`.
            slope = tl.where(logit == summary, score * rest / tl.load(tie_counts + trace), 0.0)
        elif AGGREGATE == "product":
            slope = tl.exp(summary) * rest
        elif AGGREGATE == "mean":
            slope = score * rest / (end - first).to(tl.float32)
        else:
            slope = tl.where(step == end - 1, score * rest, 0.0)
        grad = tl.load(d_logits + step) + tl.load(d_scores + step) * score * rest + d_reward * slope
        if targets is not None:
            grad += (
                tl.load(d_losses + step) * tl.load(loss_weights + step) * (score - tl.load(targets + step))
            )
        grad /= temperature
        tl.store(d_shift + step, grad)

        row = _load_row(hidden + tl.load(positions + step) * H, H, BLOCK)
        d_row = grad * head
        if norm_weight is not None:
            inverse_rms = tl.rsqrt(tl.sum(row * row) / H + eps)
            row *= inverse_rms
            d_row = inverse_rms * (d_row - row * (tl.sum(d_row * row) / H))
        d_head += grad * row
        tl.store(d_rows + tl.cast(step, tl.int64) * H + columns, d_row, mask=columns < H)
    tl.store(d_heads + trace * H + columns, d_head, mask=columns < H)
