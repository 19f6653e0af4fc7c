"""The segment cache: what was computed for a segment is kept, so that one more step costs one step."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor, nn

from prm.model.backbone import Backbone
from prm_kernels import Segments, TreePlan, pack, tree_attention
from prm_kernels.tree import by_prefix

# Python's own share, rounded up: an entry's objects, and a token id with its place in a tuple.
ENTRY_BYTES = 1536
TOKEN_BYTES = 40

# The number of the entry before, or -1, and the segment's token ids.
_Key = tuple[int, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Entry:
    key: _Key
    number: int
    memory: Tensor  # [tokens, layers, 2, kv heads, dim]: keys and values
    state: Tensor  # [width], of the last token
    logprob: float | None  # of the whole segment, if the cache keeps these; a first segment has none

    @property
    def size(self) -> int:
        return self.memory.nbytes + self.state.nbytes + ENTRY_BYTES + TOKEN_BYTES * len(self.memory)


@dataclass(frozen=True)
class Reading:
    """One trace."""

    number: int
    entries: list[Entry]
    computed: int  # tokens; a shared segment is charged to the first trace that needs it


class SegmentCache:
    """At most `capacity` bytes of entries, least recently used out first. Threads may share it.

    An entry is always more recent than those that follow it, so a trace is dropped from its end.
    """

    def __init__(self, backbone: Backbone, capacity: int, logprobs: bool = False) -> None:
        self.backbone = backbone
        self.capacity = capacity
        self.size = 0
        self.hits = 0  # tokens that were found here
        self._logprobs = logprobs
        self._entries: OrderedDict[_Key, Entry] = OrderedDict()
        self._numbers = count()
        self._weights: object = None
        self._lock = threading.RLock()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0

    def read(
        self, traces: Sequence[Segments], budget: int, backbone: Backbone | None = None
    ) -> Iterator[list[Reading]]:
        """Every trace, in batches of relatives with at most `budget` tokens that the cache lacks.

        Each thread gives a `backbone` of its own, with the same weights.
        """
        backbone = backbone or self.backbone
        if (weights := _fingerprint(backbone)) != self._weights:
            self.clear()
            self._weights = weights
        for group in pack(traces, budget, lambda trace: len(self._find(trace)), self._schedule(traces)):
            paths = [self._find(traces[number]) for number in group]
            with self._lock:
                self.hits += sum(len(entry.memory) for path in paths for entry in path)
            computed, finite = self._complete(backbone, [traces[number] for number in group], paths)
            # An overflow can spread to a prefix within its batch, and must not reach later calls through it.
            if finite:
                self._keep(paths)
            yield list(map(Reading, group, paths, computed))

    def _schedule(self, traces: Sequence[Segments]) -> list[int]:
        """Traces that are mostly here go first, and are dropped last.

        Otherwise a call slightly too large for the cache pushes each one out just before it is needed.
        """
        paths = [self._find(trace) for trace in traces]
        cold = [
            2 * sum(len(entry.memory) for entry in path) <= sum(map(len, trace))
            for trace, path in zip(traces, paths, strict=True)
        ]
        order = sorted(by_prefix(traces), key=cold.__getitem__)
        self._keep([paths[number] for number in reversed(order)])
        return order

    def _find(self, trace: Segments) -> list[Entry]:
        path: list[Entry] = []
        for segment in trace:
            entry = self._entries.get((path[-1].number if path else -1, tuple(segment)))
            if entry is None:
                break
            path.append(entry)
        return path

    @torch.no_grad()
    def _complete(
        self, backbone: Backbone, traces: list[Segments], paths: list[list[Entry]]
    ) -> tuple[list[int], bool]:
        """Extend each path to its whole trace. Returns each one's cost, and whether all states are finite."""
        computed = [0] * len(traces)
        pending = [i for i, trace in enumerate(traces) if len(paths[i]) < len(trace)]
        if not pending:
            return computed, True
        known = [len(paths[i]) for i in pending]
        plan = TreePlan([traces[i] for i in pending], backbone.model.device, known)
        entries = {
            n: e
            for i, nodes in zip(pending, plan.paths, strict=True)
            for n, e in zip(nodes, paths[i], strict=False)
        }
        new = [node for node in range(len(plan.spans)) if node not in entries]

        hidden, memory = self._forward(backbone, plan, [entries[node] for node in plan.known])
        logprobs = {}
        if self._logprobs:
            steps = [node for node in new if plan.predecessors[plan.spans[node].start] >= 0]
            logprobs = dict(zip(steps, backbone.logprobs(plan, hidden, steps).steps.tolist(), strict=True))
        # Copies, since a view would keep its whole batch alive.
        memories = torch.ops.aten.split_with_sizes_copy(memory, [len(plan.spans[node]) for node in new])
        states = torch.ops.aten.unbind_copy(hidden[plan.index([plan.ends[node] for node in new])])
        tensors = dict(zip(new, zip(memories, states, strict=True), strict=True))

        for i, nodes in zip(pending, plan.paths, strict=True):
            path = paths[i]
            for node, segment in zip(nodes[len(path) :], traces[i][len(path) :], strict=True):
                if node not in entries:
                    key = path[-1].number if path else -1, tuple(segment)
                    entries[node] = Entry(key, next(self._numbers), *tensors[node], logprobs.get(node))
                    computed[i] += len(segment)
                path.append(entries[node])
        return computed, bool(hidden.isfinite().all())

    def _forward(self, backbone: Backbone, plan: TreePlan, known: list[Entry]) -> tuple[Tensor, Tensor]:
        """The states as the plan numbers them, and the flat tokens' keys and values."""
        memory = torch.empty(0)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            nonlocal memory
            if layer == 0:
                memory = v.new_empty(plan.keys, backbone.model.config.num_hidden_layers, 2, *v.shape[1:])
                if known:
                    torch.cat([entry.memory for entry in known], out=memory[len(plan) :])
            keys, values = memory[:, layer].unbind(1)
            keys[: len(plan)], values[: len(plan)] = k, v
            return tree_attention(q, keys, values, plan, scale)

        hidden = backbone.run(plan.input_ids, plan.position_ids, attend)
        if known:
            hidden = torch.cat([hidden, torch.stack([entry.state for entry in known])])
        return hidden, memory[: len(plan)]

    def _keep(self, paths: list[list[Entry]]) -> None:
        with self._lock:
            for path in paths:
                room, fitting = self.capacity, []
                for entry in path:
                    if (room := room - entry.size) < 0:
                        break  # it could not stay, so it should push nothing out
                    fitting.append(entry)
                for entry in reversed(fitting):
                    if entry.key not in self._entries:
                        self._entries[entry.key] = entry
                        self.size += entry.size
                    self._entries.move_to_end(entry.key)
            while self.size > self.capacity:
                self.size -= self._entries.popitem(last=False)[1].size


def _fingerprint(model: nn.Module) -> object:
    """Differs once the weights have changed.

    Writes through `.data`, as DeepSpeed and peft make, raise no version number, so a few values are read too.
    """
    weights = [parameter.detach() for parameter in model.parameters()]
    samples = torch.cat([weight.flatten()[:: weight.numel() // 16 + 1] for weight in weights])
    versions = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    return versions, samples.view(torch.uint8).tolist()
