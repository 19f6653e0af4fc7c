"""A batch of traces as a prefix tree, laid out as one flat sequence of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from prm_kernels.ops.layout import upload

# One trace: the prompt's token ids, then each later segment's.
Segments = Sequence[Sequence[int]]


class Context(tuple[int, ...]):
    """Marks a segment that is read like any other, but is no step: it gets no score, and bears no loss."""


def step_places(trace: Segments) -> list[int]:
    """Where a trace's steps are. Every other piece of code asks here."""
    return [place for place in range(1, len(trace)) if not isinstance(trace[place], Context)]


@dataclass(frozen=True)
class Run:
    """Consecutive flat tokens `own`, which see the tokens of `ancestors` and each other causally."""

    ancestors: tuple[range, ...]
    own: range

    @property
    def queries(self) -> int:
        return len(self.own)

    @property
    def keys(self) -> int:
        return sum(map(len, self.ancestors)) + len(self.own)

    def within(self, window: int | None, sink: int | None = None) -> "Run":
        """Without the ancestors that a sliding window hides from all its tokens. A `sink` key comes first."""
        kept, room = [], self.keys if window is None else window - 1
        for span in reversed(self.ancestors):
            if room > 0:
                kept.append(span[-room:])
            room -= len(span)
        return Run((*([] if sink is None else [range(sink, sink + 1)]), *reversed(kept)), self.own)


@dataclass(eq=False)
class _Node:
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)
    number: int = -1
    known: bool = False

    def extend(self, trace: Segments, known: int) -> tuple[list["_Node"], int]:
        """Add a trace below this node. Returns its nodes, and how many tokens it adds to compute."""
        node, path, added = self, [], 0
        for depth, segment in enumerate(map(tuple, trace)):
            if segment not in node.children:
                node.children[segment] = _Node(known=depth < known)
                added += len(segment) * (depth >= known)
            node = node.children[segment]
            if node.known != (depth < known):
                raise ValueError("Traces that share a segment must agree on whether it is known.")
            path.append(node)
        return path, added


class TreePlan:
    """Equal leading segments merged, and each distinct segment (a node) laid out once, depth first.

    `known` says how many leading segments of each trace were computed earlier. Their tokens are not in the
    flat sequence. Attention finds their keys and values after the flat tokens' own, and the heads find one
    last state for each after the flat tokens' states, both in the order of `self.known`.

    Attributes:
        input_ids, position_ids: [tokens]; a position counts from the start of the token's own trace.
        predecessors: for each token, the state that predicts it, or -1. A branch's first token follows
            its parent's last, which need not be its neighbour.
        spans: each node's keys; for a node that is not known, these are its flat tokens.
        ends: each node's last state.
        paths: each trace's nodes, the prompt's first.
        steps: of those, the nodes of its steps; `places` has their indices in the path.
        runs: the flat sequence cut wherever it jumps to another branch.
    """

    def __init__(
        self,
        traces: Sequence[Segments],
        device: torch.device | str = "cpu",
        known: Sequence[int] | None = None,
    ) -> None:
        if not traces or not all(len(trace) and all(map(len, trace)) for trace in traces):
            raise ValueError("A tree needs at least one trace, and every segment at least one token.")
        root = _Node()
        paths, added = zip(*map(root.extend, traces, known or [0] * len(traces)), strict=True)
        size = next_known = sum(added)

        self.device = torch.device(device)
        self.spans: list[range] = []
        self.ends: list[int] = []
        self.known: list[int] = []
        self.predecessors: list[int] = []
        self.runs: list[Run] = []
        ids: list[int] = []
        positions: list[int] = []
        pending: list[tuple[tuple[int, ...], _Node, int, tuple[range, ...], int]] = [
            (segment, node, 0, (), -1) for segment, node in reversed(root.children.items())
        ]
        while pending:
            segment, node, depth, lineage, before = pending.pop()
            node.number = len(self.spans)
            if node.known:
                span, end = range(next_known, next_known + len(segment)), size + len(self.known)
                next_known = span.stop
                self.known.append(node.number)
            else:
                span = range(len(ids), len(ids) + len(segment))
                end = span[-1]
                if ids and before == span.start - 1:
                    self.runs[-1] = Run(self.runs[-1].ancestors, range(self.runs[-1].own.start, span.stop))
                else:
                    self.runs.append(Run(lineage, span))
                self.predecessors += [before, *span[:-1]]
                ids += segment
                positions += range(depth, depth + len(segment))
            self.spans.append(span)
            self.ends.append(end)
            below = depth + len(segment), _joined(lineage, span), end
            pending += [(child_ids, child, *below) for child_ids, child in reversed(node.children.items())]

        self.paths = [[node.number for node in path] for path in paths]
        self.places = list(map(step_places, traces))
        self.steps = [[path[i] for i in places] for path, places in zip(self.paths, self.places, strict=True)]
        self.input_ids = self.index(ids)
        self.position_ids = self.index(positions)
        self.longest = max(sum(map(len, trace)) for trace in traces)
        self.keys = next_known
        # Index tensors that attention derives from the runs, built once and used by every layer.
        self.derived: dict[object, object] = {}

    def __len__(self) -> int:
        return len(self.predecessors)

    def tokens(self, nodes: Iterable[int]) -> list[int]:
        """The flat tokens of the nodes, in order. `tokens(paths[i])` is trace i."""
        return [token for node in nodes for token in self.spans[node]]

    def step_nodes(self) -> list[int]:
        """The node of every step of every trace, in order; a shared step comes once for each trace."""
        return [node for steps in self.steps for node in steps]

    def step_lengths(self) -> list[list[int]]:
        return [[len(self.spans[node]) for node in steps] for steps in self.steps]

    def index(self, values: Sequence[int]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.long), self.device)

    def offsets(self, lengths: Iterable[int]) -> Tensor:
        return self.index([0, *accumulate(lengths)])


def _joined(spans: tuple[range, ...], span: range) -> tuple[range, ...]:
    if spans and spans[-1].stop == span.start:
        return (*spans[:-1], range(spans[-1].start, span.stop))
    return (*spans, span)


def key_index(runs: Sequence[Run]) -> Tensor:
    """Every run's keys, one run after another, on the CPU."""
    spans = [(span.start, len(span)) for run in runs for span in (*run.ancestors, run.own)]
    starts, lengths = torch.tensor(spans).unbind(1)
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts))


def pack(
    traces: Sequence[Segments],
    budget: int,
    known: Callable[[Segments], int] = lambda _: 0,
    order: Iterable[int] | None = None,
) -> Iterator[list[int]]:
    """Group trace numbers so that each group has at most `budget` tokens to compute, relatives together.

    A group may grow to twice the prefix that its traces share, or a long prompt would be read again for each
    of them. `known` is asked about a group's traces only after the previous group was handed out, so it may
    learn from that one.
    """
    group: list[int] = []
    root, used = _Node(), 0
    for number in by_prefix(traces) if order is None else order:
        trace, skipped = traces[number], known(traces[number])
        _, added = root.extend(trace, skipped)
        shared = sum(map(len, trace[skipped:])) - added
        if used and added and used + added > max(budget, 2 * shared):
            yield group
            group, root, used = [], _Node(), 0
            _, added = root.extend(trace, known(trace))
        group.append(number)
        used += added
    if group:
        yield group


def by_prefix(traces: Sequence[Segments]) -> list[int]:
    """The trace numbers, with relatives side by side."""
    return sorted(range(len(traces)), key=lambda i: [tuple(segment) for segment in traces[i]])
