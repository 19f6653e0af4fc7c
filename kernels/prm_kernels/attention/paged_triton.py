# mypy: allow-untyped-defs, allow-incomplete-defs
"""`paged_attention` in Triton: one launch, which reads the cache in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prm_kernels.attention.paged import SlotTable
from prm_kernels.ops.dispatch import interpreting
from prm_kernels.ops.layout import upload


def attend(
    query: Tensor, memory: Tensor, table: SlotTable, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    (_, heads, dim), kv_heads = query.shape, memory.shape[2]
    group, width = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    large = width * query.itemsize > 256  # such blocks would not fit the registers
    if (how := ("triton", query.device, group, large, window)) not in table.derived:
        rows = max(16 if large or len(query) == len(table.queries) else 64, triton.next_power_of_2(group))
        table.derived[how] = (
            rows,
            *(upload(t, query.device) for t in (table.tiles(rows // group, window), table.slots)),
        )
    rows, tiles, slots = table.derived[how]
    query = query if query.stride()[1:] == (dim, 1) else query.contiguous()
    output = query.new_empty(query.shape)
    # The interpreter cannot multiply bf16.
    upcast = query.dtype == torch.float32 or interpreting()
    with torch.cuda.device_of(query):
        paged_kernel[(len(tiles), kv_heads)](
            query, memory.contiguous(), output, tiles, slots, sinks, query.stride(0), scale, window or 2**30,
            KV_HEADS=kv_heads, GROUP=group, DIM=dim, WIDTH=width,
            ROWS=rows, COLUMNS=16 if large or upcast else 64, UPCAST=upcast,
            num_warps=4 if rows == 16 else 8, num_stages=2,
        )  # fmt: skip
    return output


@triton.jit
def paged_kernel(
    query, memory, output, tiles, slots, sinks, stride, scale, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """An online softmax for one tile and one kv head. Its query heads share each load of keys and values."""
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    own_slots, keys = slots + tl.load(tile + 2), tl.load(tile + 3).to(tl.int32)
    rows, features = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    tokens, heads, used = rows // GROUP, kv_head * GROUP + rows % GROUP, features[None, :] < DIM
    live = (tokens < count)[:, None] & used
    within = heads[:, None] * DIM + features[None, :]
    q = tl.load(query + (first + tokens)[:, None] * stride + within, mask=live, other=0.0)
    last = tl.minimum(keys - count + tokens, keys - 1)  # the last key that each row sees

    if sinks is None:
        # Finite, since a window may hide a whole block from a row.
        peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    else:
        peak, total = tl.load(sinks + heads).to(tl.float32), tl.full((ROWS,), 1.0, tl.float32)
    mixed = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, keys, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        slot = tl.load(own_slots + columns, mask=columns < keys, other=0).to(tl.int64)
        place = memory + (slot[:, None] * 2 * KV_HEADS + kv_head) * DIM + features[None, :]
        wanted = (columns < keys)[:, None] & used
        k, v = tl.load(place, mask=wanted, other=0.0), tl.load(place + KV_HEADS * DIM, mask=wanted, other=0.0)
        if UPCAST:
            scores = tl.dot(q.to(tl.float32), tl.trans(k).to(tl.float32), input_precision="ieee")
        else:
            scores = tl.dot(q, tl.trans(k))
        back = last[:, None] - columns[None, :]
        scores = tl.where((back >= 0) & (back < window), scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total, mixed, peak = total * fade + tl.sum(weights, 1), mixed * fade[:, None], new_peak
        if UPCAST:
            mixed = tl.dot(weights, v.to(tl.float32), mixed, input_precision="ieee")
        else:
            mixed = tl.dot(weights.to(v.dtype), v, mixed)
    place = output + (first + tokens)[:, None] * (KV_HEADS * GROUP * DIM) + within
    tl.store(place, (mixed / total[:, None]).to(output.dtype.element_ty), mask=live)
