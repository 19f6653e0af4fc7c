"""Attention over a prefix tree: each run of tokens sees its ancestors and itself."""

from typing import cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prm_kernels.attention import sdpa, varlen
from prm_kernels.attention.chunks import Chunk, Layout
from prm_kernels.ops.layout import gather_rows
from prm_kernels.tree import TreePlan

# Gathered keys are kept for backward only while they stay within this multiple of the tree's tokens.
MAX_SAVED_KEYS_RATIO = 4


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float | None = None
) -> Tensor:
    """`query` [tokens, heads, dim], `key` and `value` [plan.keys, kv heads, dim] -> [tokens, heads, dim]."""
    if (len(query), len(key), len(value)) != (len(plan), plan.keys, plan.keys):
        raise ValueError(
            f"The plan has {len(plan)} queries and {plan.keys} keys, "
            f"but got {len(query)} queries, {len(key)} keys and {len(value)} values."
        )
    if torch.is_autocast_enabled(device := query.device.type):
        # The rotary embedding widens queries and keys to fp32.
        query, key, value = (states.to(torch.get_autocast_dtype(device)) for states in (query, key, value))
    path = attention_path(query.device, query.dtype, query.shape[2])
    if path not in plan.derived:
        plan.derived[path] = sdpa.layout(plan) if path == "sdpa" else varlen.layout(plan, path)
    chunks, slots = cast(Layout, plan.derived[path])

    def attend(chunk: Chunk, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return chunk.attend(
            query[chunk.queries] if isinstance(chunk.queries, slice) else gather_rows(query, chunk.queries),
            gather_rows(key, chunk.keys),
            gather_rows(value, chunk.keys),
            scale=scale,
        )

    if torch.is_grad_enabled() and sum(len(chunk.keys) for chunk in chunks) > MAX_SAVED_KEYS_RATIO * len(key):
        parts = [checkpoint(attend, chunk, query, key, value, use_reentrant=False) for chunk in chunks]
    else:
        parts = [attend(chunk, query, key, value) for chunk in chunks]
    output = parts[0] if len(parts) == 1 else torch.cat(parts)
    return output if slots is None else output.index_select(0, slots)


def attention_path(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """`flash-attn`, `torch-varlen` or `sdpa`: the first that can take such states."""
    if dtype == torch.float32 or head_size % 8 or head_size > 256 or not varlen.runs_on(device):
        return "sdpa"
    return "flash-attn" if varlen.flash_attn() else "torch-varlen"
