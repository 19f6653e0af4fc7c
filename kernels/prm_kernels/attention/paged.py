"""Attention over a cache in which each token has a slot, and a trace's slots may lie anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from prm_kernels.ops.dispatch import Backend, choose_backend
from prm_kernels.tree import TreePlan, key_index


@dataclass(eq=False)
class SlotTable:
    """Which slots each query sees. Its tensors are on the CPU.

    The queries come in runs. A run's last query sees all the run's keys, and each earlier one sees one fewer.
    """

    slots: Tensor  # int32: the keys of one run after another
    queries: Tensor  # [runs]
    keys: Tensor  # [runs]
    # A hint, for runs of one query: each group of neighbours, as its size and the leading keys it shares.
    shared: Sequence[tuple[int, int]] = ()
    # What a back end derives from these, built once and used by every layer.
    derived: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: TreePlan, slots: Tensor) -> Self:
        """`slots` has one for each of the plan's keys."""
        queries, keys = torch.tensor([(run.queries, run.keys) for run in plan.runs]).unbind(1)
        return cls(slots[key_index(plan.runs)], queries, keys)

    def part(self, start: int, stop: int) -> "SlotTable":
        """For these of the queries."""
        ends = self.queries.cumsum(0)
        queries = ends.clamp(max=stop) - (ends - self.queries).clamp(min=start)
        keys, first = (
            (self.keys - (ends - stop).clamp(min=0))[queries > 0],
            int(self.keys[ends <= start].sum()),
        )
        return SlotTable(self.slots[first : first + int(keys.sum())], queries[queries > 0], keys)

    def own_slots(self) -> Tensor:
        """Of each query's own key."""
        shifts = (self.keys.cumsum(0) - self.queries.cumsum(0)).repeat_interleave(self.queries)
        return self.slots[shifts + torch.arange(len(shifts))].long()

    def tiles(self, size: int, window: int | None = None) -> Tensor:
        """The runs cut to at most `size` queries. A row: first query, queries, first of `slots`, keys."""
        counts = (self.queries + size - 1) // size
        run = torch.repeat_interleave(counts)
        done = size * (torch.arange(len(run)) - starts(counts)[run])
        left = self.queries[run] - done
        queries = left.clamp(max=size)
        keys = self.keys[run] - left + queries
        hidden = 0 if window is None else (keys - queries - window + 1).clamp(min=0)
        first = starts(self.keys)[run] + hidden
        return torch.stack([starts(self.queries)[run] + done, queries, first, keys - hidden], 1)


def starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def paged_attention(
    query: Tensor, memory: Tensor, table: SlotTable, scale: float | None = None, backend: Backend = "auto",
    *, window: int | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`query` [tokens, heads, dim] and `memory` [slots, 2, kv heads, dim] -> [tokens, heads, dim].

    `memory` holds keys, then values. Slots that the table does not name are never read. It has no gradient.
    `window` and `sinks` are as in `tree_attention`.
    """
    sizes = query.shape[2], query.shape[1], memory.shape[2], sinks is not None
    if choose_backend(backend, query.device, "paged_attention", query.dtype, *sizes) == "triton":
        from prm_kernels.attention.paged_triton import attend
    else:
        from prm_kernels.attention.paged_torch import attend
    return attend(query, memory, table, query.shape[2] ** -0.5 if scale is None else scale, window, sinks)
