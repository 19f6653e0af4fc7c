"""Tree attention through PyTorch's SDPA, on runs of like size padded to rectangles."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from prm_kernels.attention import chunks
from prm_kernels.attention.chunks import Chunk, Layout, bounded
from prm_kernels.ops.layout import upload
from prm_kernels.tree import Run, TreePlan, key_index

# Longer runs are cut, so that no mask is quadratic in a trace's length.
MAX_MASKED_QUERIES = 256
MIN_CAUSAL_QUERIES = 64
# Query-key pairs of padding that cost about as much as one more call.
PADDING_FOR_A_CALL = 4096


@dataclass(frozen=True)
class _Block:
    """One call's shape. A position here counts along a run's keys."""

    runs: int
    queries: int
    keys: int
    positions: Tensor | None  # [runs, queries]; None if query j is at position j, which needs no mask


def layout(plan: TreePlan, device: torch.device, window: int | None, sink: int | None) -> Layout:
    squares, masked = [], []
    for run in plan.runs:
        if _is_causal(run) and run.keys <= (window or run.keys):
            squares.append(run.within(None, sink))
        else:
            masked += [piece.within(window, sink) for piece in _cut(run)]
    groups = [(g, True) for g in _alike(squares, causal=True)] + [(g, False) for g in _alike(masked, False)]

    result, slots, row = [], [0] * len(plan), 0
    for members in bounded(groups, lambda g: len(g[0]) * max(run.keys for run in g[0]), plan.keys):
        queries, keys, blocks = [], [], []
        for runs, causal in members:
            own, total = torch.tensor([(run.queries, run.keys) for run in runs])[:, :, None].unbind(1)
            # Padding repeats a run's own token: as a key it lies in the future, as a query it is never read.
            columns = torch.arange(int(total.max()))
            if causal:
                positions = columns.clamp(total - own, total - 1)
            else:
                positions = (total - own + torch.arange(int(own.max()))).minimum(total - 1)
            paths = key_index(runs)[total.cumsum(0) - total + columns.minimum(total - 1)]
            keys.append(paths.flatten())
            queries.append(paths.gather(1, positions).flatten())
            width = positions.shape[1]
            blocks.append(_Block(len(runs), width, len(columns), None if causal else positions.to(device)))
            for run in runs:
                first = row + causal * (run.keys - run.queries)
                slots[run.own.start : run.own.stop] = range(first, first + run.queries)
                row += width
        indices = torch.cat(queries).to(device), torch.cat(keys).to(device)
        result.append(Chunk(*indices, partial(_attend, blocks, window, sink is not None)))
    return Layout(result, upload(torch.tensor(slots), device))


def _attend(
    blocks: list[_Block],
    window: int | None,
    sink: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
) -> Tensor:
    if query.device.type != "cpu":
        # With grouped heads, a GPU falls back to the SDPA kernel that holds every score in memory.
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    query_rows = [block.runs * block.queries for block in blocks]
    key_rows = [block.runs * block.keys for block in blocks]
    outputs = []
    for block, *states in zip(
        blocks, query.split(query_rows), key.split(key_rows), value.split(key_rows), strict=True
    ):
        visible = None
        if block.positions is not None:
            columns, own = torch.arange(block.keys, device=query.device), block.positions[:, None, :, None]
            visible = columns <= own
            if window:
                visible &= (columns > own - window) | (columns < int(sink))
        q, k, v = (part.unflatten(0, (block.runs, -1)).transpose(1, 2) for part in states)
        output = scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _is_causal(run: Run) -> bool:
    """Whether a causal square with idle queries for the ancestors is less work than a masked rectangle."""
    return run.queries >= MIN_CAUSAL_QUERIES and 2 * run.queries >= run.keys


def _cut(run: Run) -> Iterator[Run]:
    for start in range(0, run.queries, MAX_MASKED_QUERIES):
        yield Run((*run.ancestors, run.own[:start]), run.own[start : start + MAX_MASKED_QUERIES])


def _alike(runs: list[Run], causal: bool) -> Iterator[list[Run]]:
    """Group runs within the key bound, while padding one costs less than a call of its own."""
    group: list[Run] = []
    height = width = 0
    sizes = [(run.keys if causal else run.queries, run.keys, run) for run in runs]
    for queries, keys, run in sorted(sizes, key=lambda size: size[:2], reverse=True):
        wider = max(width, keys)
        padding = height * (wider * (len(group) + 1) - width * len(group)) - queries * keys
        if group and (padding > PADDING_FOR_A_CALL or wider * (len(group) + 1) > chunks.MAX_CHUNK_KEYS):
            yield group
            group, height, wider = [], 0, keys
        group.append(run)
        height, width = max(height, queries), wider
    if group:
        yield group
