"""Attention over a prefix tree: each run of tokens sees its ancestors and itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from prm_kernels.tree import Run, TreePlan

MAX_RUN_QUERIES = 512
MAX_CHUNK_KEYS = 16_384
# Gathered keys are kept for backward only while they stay within this multiple of the tree's tokens.
MAX_SAVED_KEYS_RATIO = 4


@dataclass(frozen=True)
class _Chunk:
    """Runs padded to one rectangle. A run's keys are a path from the root, so key j is at position j."""

    queries: Tensor  # [runs, most queries] flat tokens
    keys: Tensor  # [runs, most keys] flat tokens
    positions: Tensor  # [runs, most queries]


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: TreePlan,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`query` [tokens, heads, dim], `key` and `value` [tokens, kv heads, dim] -> [tokens, heads, dim]."""
    if "sdpa" not in plan.derived:
        plan.derived["sdpa"] = _layout(plan)
    chunks, slots = cast(tuple[list[_Chunk], Tensor], plan.derived["sdpa"])
    gathered = sum(chunk.keys.numel() for chunk in chunks)
    if torch.is_grad_enabled() and gathered > MAX_SAVED_KEYS_RATIO * len(plan):
        parts = [
            checkpoint(_attend, query, key, value, chunk, scale, dropout, use_reentrant=False)
            for chunk in chunks
        ]
    else:
        parts = [_attend(query, key, value, chunk, scale, dropout) for chunk in chunks]
    return torch.cat(parts).index_select(0, slots)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, chunk: _Chunk, scale: float | None, dropout: float
) -> Tensor:
    def gather(states: Tensor, index: Tensor) -> Tensor:
        return states.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)

    visible = torch.arange(chunk.keys.shape[1], device=query.device) <= chunk.positions[:, None, :, None]
    output = scaled_dot_product_attention(
        gather(query, chunk.queries),
        gather(key, chunk.keys),
        gather(value, chunk.keys),
        attn_mask=visible,
        dropout_p=dropout,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output.transpose(1, 2).flatten(0, 1)


def _layout(plan: TreePlan) -> tuple[list[_Chunk], Tensor]:
    """The chunks, and for each flat token its row among their concatenated outputs."""
    chunks: list[_Chunk] = []
    slots = [0] * len(plan)
    row = 0
    for runs in _group(sorted(_bounded(plan.runs), key=_queries, reverse=True)):
        most_queries, most_keys = _queries(runs[0]), max(map(_keys, runs))
        queries: list[int] = []
        keys: list[int] = []
        for run in runs:
            own = range(run.start, run.stop)
            # Padding repeats the last token: as a key it lies in the future, as a query it is never read.
            queries += [*own, *[own[-1]] * (most_queries - len(own))]
            keys += [*run.ancestors, *own, *[own[-1]] * (most_keys - _keys(run))]
            slots[run.start : run.stop] = range(row, row + len(own))
            row += most_queries
        query_index = plan.index(queries).view(len(runs), -1)
        key_index = plan.index(keys).view(len(runs), -1)
        chunks.append(_Chunk(query_index, key_index, plan.position_ids[query_index]))
    return chunks, plan.index(slots)


def _bounded(runs: list[Run]) -> Iterator[Run]:
    """Cut long runs, so that no mask is quadratic in a trace's length."""
    for run in runs:
        for start in range(run.start, run.stop, MAX_RUN_QUERIES):
            ancestors = [*run.ancestors, *range(run.start, start)]
            yield Run(ancestors, start, min(start + MAX_RUN_QUERIES, run.stop))


def _group(runs: list[Run]) -> Iterator[list[Run]]:
    """Group runs, given longest first, within the key bound and with little padding."""
    group: list[Run] = []
    most_keys = 0
    for run in runs:
        most_keys = max(most_keys, _keys(run))
        if group and (
            most_keys * (len(group) + 1) > MAX_CHUNK_KEYS or _queries(group[0]) > 2 * _queries(run) + 32
        ):
            yield group
            group, most_keys = [], _keys(run)
        group.append(run)
    yield group


def _queries(run: Run) -> int:
    return run.stop - run.start


def _keys(run: Run) -> int:
    return len(run.ancestors) + _queries(run)
