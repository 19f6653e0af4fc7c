"""Attention over a prefix tree: each run of tokens sees its ancestors and itself."""

from typing import cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prm_kernels.attention import sdpa, varlen
from prm_kernels.attention.chunks import Chunk, Layout
from prm_kernels.attention.sinks import with_logits, with_sink
from prm_kernels.ops.layout import gather_rows
from prm_kernels.tree import TreePlan
from prm_kernels.trials import passes

# Gathered keys are kept for backward only while they stay within this multiple of the tree's tokens.
MAX_SAVED_KEYS_RATIO = 4


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float | None = None,
    *, window: int | None = None, sinks: Tensor | None = None, path: str | None = None,
) -> Tensor:  # fmt: skip
    """`query` [tokens, heads, dim], `key` and `value` [plan.keys, kv heads, dim] -> [tokens, heads, dim].

    A token sees at most `window` keys, its own among them. `sinks` is [heads], a logit that joins each
    softmax. `path` overrides `attention_path`.
    """
    if (len(query), len(key), len(value)) != (len(plan), plan.keys, plan.keys):
        raise ValueError(
            f"The plan has {len(plan)} queries and {plan.keys} keys, "
            f"but got {len(query)} queries, {len(key)} keys and {len(value)} values."
        )
    if torch.is_autocast_enabled(kind := query.device.type):
        # The rotary embedding widens queries and keys to fp32.
        query, key, value = (states.to(torch.get_autocast_dtype(kind)) for states in (query, key, value))
    dim, device, sink = query.shape[2], query.device, None if sinks is None else plan.keys
    scale, window = scale or dim**-0.5, window if window and window < plan.longest else None
    if sinks is not None:
        query, (key, value) = with_logits(query, sinks, scale), with_sink(key, value)
        path = "sdpa" if window else path  # a library's window would slide past the sink
    path = path or attention_path(device, query.dtype, query.shape[2])
    if (how := (device, window, sink, path)) not in plan.derived:
        plan.derived[how] = sdpa.layout(plan, *how[:3]) if path == "sdpa" else varlen.layout(plan, *how)
    chunks, slots = cast(Layout, plan.derived[how])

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
    output = output if sinks is None else output[..., :dim]
    return output if slots is None else output.index_select(0, slots)


def attention_path(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """`flash-attn`, `torch-varlen` or `sdpa`: the first that takes such states, and is right on a trial."""
    candidates = varlen.candidates(device, dtype, head_size)
    return next((path for path in candidates if passes(path, device, dtype, head_size)), "sdpa")
