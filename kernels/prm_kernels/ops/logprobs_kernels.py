# mypy: allow-untyped-defs, allow-incomplete-defs
"""The Triton kernels of `step_logprobs`; `logprobs_triton` launches them.

The model's sizes (V, H) are compile-time constants. The batch's sizes and the alignment of its index tensors
are left unspecialised, so a new batch never compiles anything.
"""

import triton
import triton.language as tl


@triton.jit
def _logit_block(
    hidden, weight, bias, rows, words, gain, cap,
    V: tl.constexpr, H: tl.constexpr, DEPTH: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """Final logits for `rows` of hidden by `words` of the vocabulary. The caller masks words beyond V."""
    words = tl.minimum(words, V - 1)
    left_rows, right_rows = hidden + rows[:, None] * H, weight + words[None, :].to(tl.int64) * H
    logits = tl.zeros((rows.shape[0], words.shape[0]), tl.float32)
    for start in range(0, H, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        lefts, rights = left_rows + columns[None, :], right_rows + columns[:, None]
        if H % DEPTH == 0:
            left, right = tl.load(lefts), tl.load(rights)
        else:
            left = tl.load(lefts, mask=columns[None, :] < H, other=0.0)
            right = tl.load(rights, mask=columns[:, None] < H, other=0.0)
        if UPCAST:
            logits = tl.dot(left.to(tl.float32), right.to(tl.float32), logits, input_precision="ieee")
        else:
            logits = tl.dot(left, right, logits)
    if bias is not None:
        logits += tl.load(bias + words).to(tl.float32)[None, :]
    logits *= gain
    if cap is not None:
        # tanh, written so that it cannot overflow. The interpreter has no libdevice.
        small = tl.exp(-2 * tl.abs(logits))
        logits = tl.where(logits < 0, -cap, cap) * (1 - small) / (1 + small)
    return logits


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions", "targets"])
def partial_lse_kernel(
    hidden, weight, bias, positions, targets, partial_lse, picked, count, gain, cap,
    SPLITS: tl.constexpr, SPAN: tl.constexpr, V: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """Online log-sum-exp of a block of tokens over one span of the vocabulary, and the targets within it."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    split = tl.program_id(1)
    live = tokens < count
    rows = tl.load(positions + tokens, mask=live, other=0)
    wanted = tl.load(targets + tokens, mask=live, other=0).to(tl.int32)

    # A finite floor, since a bias of -inf may ban a whole block and -inf minus -inf is NaN.
    peak = tl.full((ROWS,), -3e38, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    found = tl.zeros((ROWS,), tl.float32)
    first = split * SPAN
    for start in range(first, tl.minimum(first + SPAN, V), COLUMNS):
        words = start + tl.arange(0, COLUMNS)
        logits = _logit_block(hidden, weight, bias, rows, words, gain, cap, V, H, DEPTH, UPCAST)
        logits = tl.where(words[None, :] < V, logits, float("-inf"))
        found += tl.sum(tl.where(words[None, :] == wanted[:, None], logits, 0.0), 1)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak[:, None]), 1)
        peak = new_peak
    tl.store(partial_lse + tokens * SPLITS + split, peak + tl.log(total), mask=live)
    tl.store(picked + tokens, found, mask=live & (wanted >= first) & (wanted < first + SPAN))


@triton.jit(do_not_specialize_on_alignment=["offsets"])
def step_sum_kernel(
    partial_lse, picked, offsets, lse, token_logprobs, step_logprobs,
    SPLITS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Merge the spans' results for each token of one step, and add the tokens up."""
    step = tl.program_id(0).to(tl.int64)
    end = tl.load(offsets + step + 1)
    splits = tl.arange(0, BLOCK_SPLITS)[None, :]
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(tl.load(offsets + step), end, ROWS):
        tokens = start + tl.arange(0, ROWS).to(tl.int64)
        live = tokens < end
        parts = tl.load(
            partial_lse + tokens[:, None] * SPLITS + splits,
            mask=live[:, None] & (splits < SPLITS),
            other=-3e38,
        )
        peak = tl.max(parts, 1)
        merged = peak + tl.log(tl.sum(tl.exp(parts - peak[:, None]), 1))
        logprobs = tl.load(picked + tokens, mask=live, other=0.0) - merged
        tl.store(lse + tokens, merged, mask=live)
        tl.store(token_logprobs + tokens, logprobs, mask=live)
        total += tl.where(live, logprobs, 0.0)
    tl.store(step_logprobs + step, tl.sum(total))


@triton.jit(
    do_not_specialize=["count", "first_word"], do_not_specialize_on_alignment=["positions", "targets"]
)
def logit_grad_kernel(
    hidden, weight, bias, positions, targets, lse, grad, tile, count, first_word, gain, cap,
    STRIDE: tl.constexpr, V: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """One block of a tile of the raw logits' gradient.

    Blocks are written whole. Their padding repeats the last token or word, and is later multiplied by zeros.
    """
    lines = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tokens, words = tl.minimum(lines, count - 1), first_word + columns
    rows = tl.load(positions + tokens)
    logits = _logit_block(hidden, weight, bias, rows, words, gain, cap, V, H, DEPTH, UPCAST)

    wanted = tl.load(targets + tokens).to(tl.int32) - first_word
    block = -tl.exp(logits - tl.load(lse + tokens)[:, None])
    block = tl.where(columns[None, :] == wanted[:, None], block + 1, block)
    block *= (tl.load(grad + tokens) * gain)[:, None]
    if cap is not None:
        block *= cap - logits * logits / cap
    tl.store(tile + lines[:, None] * STRIDE + columns[None, :], block)


@triton.jit(do_not_specialize=["height", "depth"])
def add_product_kernel(
    out, tile, right, height, depth,
    STRIDE_M: tl.constexpr, STRIDE_K: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, UPCAST: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """`out[height, H] += tile[height, depth] @ right[depth, H]`. The tile's padding spares it a mask.

    No operand has more rows than a tile's side, so 32 bits hold every offset.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, tl.cdiv(depth, DEPTH)):
        inner = start * DEPTH + tl.arange(0, DEPTH)
        left = tl.load(tile + rows * STRIDE_M + inner[None, :] * STRIDE_K)
        inside = (inner[:, None] < depth) & (columns < H)
        block = tl.load(right + inner[:, None] * H + columns, mask=inside, other=0.0)
        if UPCAST:
            product = tl.dot(left.to(tl.float32), block.to(tl.float32), product, input_precision=PRECISION)
        else:
            product = tl.dot(left, block, product)
    places, mask = out + rows * H + columns, (rows < height) & (columns < H)
    tl.store(places, tl.load(places, mask=mask, other=0.0) + product, mask=mask)
