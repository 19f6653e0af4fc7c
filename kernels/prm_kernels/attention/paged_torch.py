"""The PyTorch twin of `paged_attention`, and a CPU's fast path.

SDPA cannot follow a table, so keys are copied for it, a block at a time that stays in the processor's cache.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from prm_kernels.attention.paged import SlotTable, starts
from prm_kernels.attention.sinks import with_logits, with_sink
from prm_kernels.hardware import is_emulated
from prm_kernels.ops.layout import upload

# On a CPU, SDPA skips little of a causal square, so runs are cut. These three grow with the processor.
TILE_QUERIES = 64
BLOCK_BYTES = 2**20  # of keys and values
BLOCK_PAIRS = 2**16  # of queries and keys
# Query-key pairs of padding that cost about as much as one more call.
PADDING_FOR_A_CALL = 2048
WORTH_SHARING = 2**14  # bytes that a query is spared, which pay for a second pass


class _Block(NamedTuple):
    """Tiles of like size, padded to a rectangle with their own last query and key."""

    tiles: int
    queries: int
    slots: Tensor  # [tiles * keys]
    # Every mask's row, and which of them each query has. Whole masks would be quadratic in a trace's length.
    # One hides the future, and one what lies before a window.
    masks: list[tuple[Tensor, Tensor]]


class _Layout(NamedTuple):
    blocks: list[_Block]
    queries: Tensor  # which query each row of the blocks holds
    rows: Tensor  # which of those rows is each query's


def attend(
    query: Tensor, memory: Tensor, table: SlotTable, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    dtype, dim, sink = query.dtype, query.shape[2], sinks is not None
    query = query.float() if is_emulated(dtype, query.device) else query
    grouped = (query if sinks is None else with_logits(query, sinks, scale)).unflatten(
        1, (memory.shape[2], -1)
    )
    if (how := ("torch", query.device, grouped.shape[2], window, sink)) not in table.derived:
        table.derived[how] = _layouts(table, grouped, memory, window, sink)
    (output, lse), *more = (_attend(part, grouped, memory, scale, sink) for part in table.derived[how])
    for shared, shared_lse in more:  # one softmax over both parts weighs them by their sums
        assert lse is not None and shared_lse is not None
        output = output.float().lerp_(shared.float(), (shared_lse - lse).sigmoid_())
    return output.flatten(1, 2)[..., :dim].to(dtype)


def _attend(
    layout: _Layout, query: Tensor, memory: Tensor, scale: float, sink: bool
) -> tuple[Tensor, Tensor | None]:
    """The output and, on a CPU, the scores' log-sum-exp. A kv head's query heads are folded into its rows."""
    outputs, sums, group = [], [], query.shape[2]
    padded = query.transpose(0, 1).index_select(1, layout.queries).flatten(1, 2)
    parts = padded.split([block.tiles * block.queries * group for block in layout.blocks], 1)
    for block, part in zip(layout.blocks, parts, strict=True):
        q = part.unflatten(1, (block.tiles, -1)).transpose(0, 1)
        gathered = memory.index_select(0, block.slots).to(q.dtype).unflatten(0, (block.tiles, -1))
        k, v = gathered.permute(2, 0, 3, 1, 4)
        masks = [rows.index_select(0, own).view(block.tiles, 1, -1, k.shape[2]) for rows, own in block.masks]
        mask = reduce(torch.add, masks) if masks else None
        if sink:
            k, v = (states.transpose(1, 2) for states in with_sink(*gathered.unbind(2)))
            mask = None if mask is None else pad(mask, (0, 1))
        if q.device.type == "cpu":
            flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
            output, lse = flash(q, k, v, attn_mask=mask, scale=scale)
            sums.append(lse.transpose(0, 1).flatten(1, 2))
        else:
            output = scaled_dot_product_attention(q, k, v, mask, scale=scale)
        outputs.append(output.transpose(0, 1).flatten(1, 2))

    def in_order(pieces: list[Tensor]) -> Tensor:
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        return joined.unflatten(1, (-1, group)).transpose(0, 1).index_select(0, layout.rows)

    return in_order(outputs), in_order(sums)[..., None] if sums else None


def _layouts(
    table: SlotTable, query: Tensor, memory: Tensor, window: int | None, sink: bool
) -> list[_Layout]:
    on_cpu = query.device.type == "cpu"
    size = max(1, torch.get_num_threads() // 2) if on_cpu else 64
    window = window if window and window < table.keys.max() else None
    tiles = table.tiles(TILE_QUERIES * min(size, 8), window)
    most = size * BLOCK_BYTES // memory[0].nbytes, size * BLOCK_PAIRS
    spared = sum((count - 1) * keys for count, keys in table.shared) * memory[0].nbytes
    if not on_cpu or window or sink or spared < WORTH_SHARING * len(tiles):
        return [_layout(tiles, table.slots, query, *most, causal=True, window=window)]
    # Neighbours read the keys that they share together, and then each its own.
    counts, keys = torch.tensor(table.shared).unbind(1)
    shared = torch.stack([starts(counts), counts, tiles[starts(counts), 2], keys], 1)
    own = tiles + keys.repeat_interleave(counts)[:, None] * torch.tensor([0, 0, 1, -1])
    return [_layout(part, table.slots, query, *most, causal=False) for part in (own, shared)]


def _layout(
    tiles: Tensor,
    slots: Tensor,
    query: Tensor,
    most_keys: int,
    most_pairs: int,
    causal: bool,
    window: int | None = None,
) -> _Layout:
    blocks, queries, rows, row = [], [], torch.empty(len(query), dtype=torch.long), 0
    tiles = tiles[(tiles[:, 1] << 32 | tiles[:, 3]).argsort(descending=True)]
    longest = int(tiles[:, 3].max())
    edge = query.new_zeros(2 * longest)
    edge[longest:] = -math.inf
    before = edge.flip(0) if window else edge
    for begin, end, height, width in _alike(tiles[:, 1::2].tolist(), most_keys, most_pairs):
        first, count, start, keys = tiles[begin:end, :, None].unbind(1)
        lines, columns = torch.arange(height).minimum(count - 1), torch.arange(width)
        queries.append((first + lines).flatten())
        rows[queries[-1]] = (row + height * torch.arange(end - begin)[:, None] + lines).flatten()
        row += lines.numel()
        own = (
            slots[(start + columns.minimum(keys - 1)).flatten()]
            if end - begin > 1
            else slots[start : start + width]
        )
        seen = (
            (keys - count + lines + 1).repeat_interleave(query.shape[2], 1) if causal and height > 1 else keys
        )
        masks = []
        if seen.min() < width:
            masks.append((edge.unfold(0, width, 1), upload(longest - seen.flatten(), query.device)))
        if window and seen.max() > window:
            hidden = (seen.flatten() - window).clamp(min=0)
            masks.append((before.unfold(0, width, 1), upload(longest - hidden, query.device)))
        blocks.append(_Block(end - begin, height, upload(own, query.device), masks))
    return _Layout(blocks, upload(torch.cat(queries), query.device), upload(rows, query.device))


def _alike(sizes: list[list[int]], most_keys: int, most_pairs: int) -> Iterator[tuple[int, int, int, int]]:
    """Blocks of tiles, tallest first: where each begins and ends, and its queries and keys."""
    begin, (height, width), needed = 0, sizes[0], 0
    for number, (queries, keys) in enumerate(sizes):
        wider, needed = max(width, keys), needed + queries * keys
        total = wider * (number - begin + 1)
        wasteful = height * total - needed > PADDING_FOR_A_CALL + needed // 8
        if number > begin and (total > most_keys or height * total > most_pairs or wasteful):
            yield begin, number, height, width
            begin, height, wider, needed = number, queries, keys, queries * keys
        width = wider
    yield begin, len(sizes), height, width
