# mypy: allow-untyped-defs, allow-incomplete-defs
"""The Triton kernels of `step_scores`. Launches set its time, so there is only one each way."""

import triton
import triton.language as tl

# These may be slices that start anywhere; specialising on their alignment would compile once per batch.
_UNALIGNED = ["positions", "offsets", "shift", "targets", "loss_weights"]
_UNALIGNED_GRADS = ["d_logits", "d_scores", "d_rewards", "d_loss"]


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


@triton.jit
def _load_head(weight, norm_weight, H: tl.constexpr, BLOCK: tl.constexpr):
    head = _load_row(weight, H, BLOCK)
    if norm_weight is not None:
        head *= _load_row(norm_weight, H, BLOCK)
    return head


@triton.jit
def _weighted(values, loss_weights, steps):
    """Weight 0 gives 0, whatever the value."""
    if loss_weights is not None:
        importance = tl.load(loss_weights + steps).to(tl.float32)
        values = tl.where(importance == 0, 0.0, importance * values)
    return values


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def score_kernel(
    hidden, positions, offsets, targets, loss_weights, weight, norm_weight, bias, shift,
    logits, scores, rewards, slopes, inverse_rms, losses, eps, temperature,
    AGGREGATE: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program a trace. `slopes` gets the derivative of its reward by each of its logits."""
    trace = tl.program_id(0).to(tl.int64)
    first, end = tl.load(offsets + trace), tl.load(offsets + trace + 1)
    head, head_bias = _load_head(weight, norm_weight, H, BLOCK), tl.load(bias).to(tl.float32)

    # The least logit, the sum of log-scores, the sum of scores or the last logit.
    summary = tl.full((), float("inf") if AGGREGATE == "min" else 0.0, tl.float32)
    ties, loss = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for step in range(first, end):
        row = _load_row(hidden + tl.load(positions + step) * H, H, BLOCK)
        logit = tl.sum(row * head)
        if norm_weight is not None:
            factor = tl.rsqrt(tl.sum(row * row) / H + eps)
            tl.store(inverse_rms + step, factor)
            logit *= factor
        logit += head_bias
        if shift is not None:
            logit += tl.load(shift + step).to(tl.float32)
        logit /= temperature
        score = _sigmoid(logit)
        tl.store(logits + step, logit)
        tl.store(scores + step, score)

        if targets is not None:
            target = tl.load(targets + step).to(tl.float32)
            entropy = -target * _log_sigmoid(logit) - (1 - target) * _log_sigmoid(-logit)
            loss += _weighted(entropy, loss_weights, step)

        if AGGREGATE == "min":
            ties = tl.where(logit < summary, 1.0, ties + (logit == summary).to(tl.float32))
            summary = tl.minimum(summary, logit, propagate_nan=tl.PropagateNan.ALL)
        elif AGGREGATE == "product":
            summary += _log_sigmoid(logit)
        elif AGGREGATE == "mean":
            summary += score
        else:
            summary = logit

    count = tl.maximum(end - first, 1).to(tl.float32)
    if AGGREGATE == "product":
        reward = tl.exp(summary)
    elif AGGREGATE == "mean":
        reward = summary / count
    else:
        reward = _sigmoid(summary)
    tl.store(rewards + trace, tl.where(end > first, reward, float("nan")))
    tl.store(losses + trace, loss)

    tl.debug_barrier()  # one thread stored the logits, and all read them
    for start in range(first, end, 128):
        steps = start + tl.arange(0, 128)
        seen = tl.load(logits + steps, mask=steps < end, other=0.0)
        slope = _sigmoid(-seen) * (reward if AGGREGATE == "product" else _sigmoid(seen))
        if AGGREGATE == "min":
            # Tied steps share the gradient, as in `torch.amin`.
            slope = tl.where(seen == summary, slope / ties, 0.0)
        elif AGGREGATE == "mean":
            slope /= count
        elif AGGREGATE == "last":
            slope = tl.where(steps == end - 1, slope, 0.0)
        tl.store(slopes + steps, slope, mask=steps < end)


@triton.jit
def _step_grads(steps, logits, slopes, targets, loss_weights, d_logits, d_scores, d_rewards, d_loss):
    """The gradient of these steps' logits. An output that nothing used has None for its own."""
    logit = tl.load(logits + steps)
    score = _sigmoid(logit)
    grad = tl.zeros(steps.shape, tl.float32)
    if d_logits is not None:
        grad += tl.load(d_logits + steps)
    if d_scores is not None:
        grad += tl.load(d_scores + steps) * score * _sigmoid(-logit)
    if d_rewards is not None:
        grad += tl.load(d_rewards + steps) * tl.load(slopes + steps)
    if d_loss is not None:
        error = score - tl.load(targets + steps).to(tl.float32)
        grad += tl.load(d_loss) * _weighted(error, loss_weights, steps)
    return grad


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=_UNALIGNED + _UNALIGNED_GRADS)
def score_grad_kernel(
    hidden, positions, targets, loss_weights, weight, norm_weight, logits, slopes, inverse_rms,
    d_logits, d_scores, d_rewards, d_loss, d_hidden, d_weight, d_norm_weight, d_bias, d_shift,
    count, temperature, H: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, SEARCH: tl.constexpr,
):  # fmt: skip
    """The first programs each take some columns of the head, and the others each take one step's row.

    `d_rewards` has a value for each step.
    """
    program = tl.program_id(0)
    if program <= H // COLUMNS:
        columns = program * COLUMNS + tl.arange(0, COLUMNS)
        inside = columns < H
        d_heads, d_biases = tl.zeros((64, COLUMNS), tl.float32), tl.zeros((64,), tl.float32)
        for start in range(0, count, 64):
            live = start + tl.arange(0, 64) < count
            steps = tl.minimum(start + tl.arange(0, 64), count - 1)
            grads = _step_grads(
                steps, logits, slopes, targets, loss_weights, d_logits, d_scores, d_rewards, d_loss
            )
            grads = tl.where(live, grads / temperature, 0.0)
            if program == 0:
                tl.store(d_shift + steps, grads, mask=live)
            d_biases += grads
            if norm_weight is not None:
                grads *= tl.load(inverse_rms + steps)
            places = hidden + tl.load(positions + steps)[:, None] * H + columns[None, :]
            d_heads += grads[:, None] * tl.load(places, mask=inside[None, :], other=0.0).to(tl.float32)
        d_head = tl.sum(d_heads, 0)
        if norm_weight is not None:
            tl.store(d_norm_weight + columns, d_head * tl.load(weight + columns, mask=inside), mask=inside)
            d_head *= tl.load(norm_weight + columns, mask=inside)
        tl.store(d_weight + columns, d_head, mask=inside)
        tl.store(d_bias, tl.sum(d_biases), mask=program == 0)
    else:
        # A row's gradient is linear in its logit's, so the steps that share a row add theirs up first.
        # Each of them then writes the same values.
        step = program - H // COLUMNS - 1
        position = tl.load(positions + step)
        shares = tl.zeros((SEARCH,), tl.float32)
        for begin in range(0, count, SEARCH):
            others = begin + tl.arange(0, SEARCH)
            same = tl.load(positions + others, mask=others < count, other=-1) == position
            theirs = _step_grads(
                tl.where(same, others, step),
                logits, slopes, targets, loss_weights, d_logits, d_scores, d_rewards, d_loss,
            )  # fmt: skip
            shares += tl.where(same, theirs, 0.0)
        d_row = tl.sum(shares) / temperature * _load_head(weight, norm_weight, H, BLOCK)
        if norm_weight is not None:
            factor = tl.load(inverse_rms + step)
            row = factor * _load_row(hidden + position * H, H, BLOCK)
            d_row = factor * (d_row - row * (tl.sum(d_row * row) / H))
        tl.store(d_hidden + position * H + tl.arange(0, BLOCK), d_row, mask=tl.arange(0, BLOCK) < H)
