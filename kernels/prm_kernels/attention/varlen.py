"""Tree attention as variable-length attention, for half precision on a GPU.

A run is one sequence whose keys are its ancestors and then itself. Both libraries align the causal mask at
the bottom right, so the run's last query sees every key.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from prm_kernels.attention.chunks import Chunk, Layout, bounded
from prm_kernels.tree import TreePlan, key_index


class _Sequences(NamedTuple):
    """In the order in which both libraries take them."""

    query_offsets: Tensor  # [runs + 1] int32
    key_offsets: Tensor
    most_queries: int
    most_keys: int


def layout(plan: TreePlan, device: torch.device, window: int | None, sink: int | None, path: str) -> Layout:
    def offsets(lengths: list[int]) -> Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    chunks, reach = [], (-1 if window is None else window - 1, 0)
    for runs in bounded((run.within(window, sink) for run in plan.runs), lambda run: run.keys, plan.keys):
        queries, keys = [run.queries for run in runs], [run.keys for run in runs]
        sequences = _Sequences(offsets(queries), offsets(keys), max(queries), max(keys))
        attend = functools.partial(_flash if path == "flash-attn" else _torch, sequences, reach)
        chunks.append(Chunk(slice(runs[0].own.start, runs[-1].own.stop), key_index(runs).to(device), attend))
    return Layout(chunks, None)


def candidates(device: torch.device, dtype: torch.dtype, head_size: int) -> list[str]:
    if dtype == torch.float32 or head_size % 8 or head_size > 256 or not runs_on(device):
        return []
    return ["flash-attn", "torch-varlen"] if flash_attn() else ["torch-varlen"]


@functools.cache
def runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    major, minor = torch.cuda.get_device_capability(device)
    # ROCm reports gfx90a and gfx942 as 9.0 and 9.4; its other cards have no such kernel.
    return (major == 9 and minor in (0, 4, 5)) if torch.version.hip else major >= 8


@functools.cache
def flash_attn() -> Callable[..., Tensor] | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except Exception as error:  # usually of a build for another torch
        if getattr(error, "name", None) != "flash_attn":
            logging.getLogger(__name__).warning("Not using flash-attn, which does not import: %s", error)
        return None
    return flash_attn_varlen_func


def _flash(
    sequences: _Sequences,
    reach: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
) -> Tensor:
    function = flash_attn()
    assert function
    return function(query, key, value, *sequences, softmax_scale=scale, causal=True, window_size=reach)


def _torch(
    sequences: _Sequences,
    reach: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options = {}
    if _takes_grouped_heads(varlen_attn):
        options["enable_gqa"] = True
    else:  # before torch 2.12
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    output = varlen_attn(query, key, value, *sequences, scale=scale, window_size=reach, **options)  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


@functools.cache
def _takes_grouped_heads(function: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters
