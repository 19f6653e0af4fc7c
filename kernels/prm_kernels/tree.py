"""A batch of traces as a prefix tree, laid out as one flat sequence of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

# One trace: the prompt's token ids, then each step's.
Segments = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Run:
    """Consecutive flat tokens `start:stop`, which see the `ancestors` tokens and each other causally."""

    ancestors: list[int]
    start: int
    stop: int


@dataclass(eq=False)
class _Node:
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)
    number: int = -1

    def extend(self, trace: Segments) -> tuple[list["_Node"], int]:
        """Add a trace below this node. Returns its nodes and how many of its tokens were new."""
        node, path, new_tokens = self, [], 0
        for segment in map(tuple, trace):
            if segment not in node.children:
                node.children[segment] = _Node()
                new_tokens += len(segment)
            node = node.children[segment]
            path.append(node)
        return path, new_tokens


class TreePlan:
    """Equal leading segments merged, and each distinct segment (a node) laid out once, depth first.

    Attributes:
        input_ids, position_ids: [tokens]; a position counts from the start of the token's own trace.
        predecessors: for each token, the flat token that predicts it, or -1. A branch's first token follows
            its parent's last, which need not be its neighbour.
        spans: each node's flat tokens.
        paths: each trace's nodes, the prompt's first.
        runs: the flat sequence cut wherever it jumps to another branch.
    """

    def __init__(self, traces: Sequence[Segments], device: torch.device | str = "cpu") -> None:
        if not traces or not all(len(trace) and all(map(len, trace)) for trace in traces):
            raise ValueError("A tree needs at least one trace, and every segment at least one token.")
        root = _Node()
        paths = [root.extend(trace)[0] for trace in traces]

        self.device = torch.device(device)
        self.spans: list[range] = []
        self.predecessors: list[int] = []
        self.runs: list[Run] = []
        ids: list[int] = []
        positions: list[int] = []
        lineage: list[int] = []  # flat tokens from the root down to the node in hand
        pending = [(segment, node, 0) for segment, node in reversed(root.children.items())]
        while pending:
            segment, node, depth = pending.pop()
            span = range(len(ids), len(ids) + len(segment))
            del lineage[depth:]
            if lineage and lineage[-1] == span.start - 1:
                self.runs[-1] = Run(self.runs[-1].ancestors, self.runs[-1].start, span.stop)
            else:
                self.runs.append(Run(lineage.copy(), span.start, span.stop))
            node.number = len(self.spans)
            self.spans.append(span)
            self.predecessors += [lineage[-1] if lineage else -1, *span[:-1]]
            ids += segment
            positions += range(depth, depth + len(segment))
            lineage += span
            pending += [(ids_, child, len(lineage)) for ids_, child in reversed(node.children.items())]

        self.paths = [[node.number for node in path] for path in paths]
        self.input_ids = self.index(ids)
        self.position_ids = self.index(positions)
        self.longest = max(positions) + 1
        # Index tensors that attention derives from the runs, built once and used by every layer.
        self.derived: dict[str, object] = {}

    def __len__(self) -> int:
        return len(self.predecessors)

    def tokens(self, nodes: Iterable[int]) -> list[int]:
        """The flat tokens of the nodes, in order. `tokens(paths[i])` is trace i."""
        return [token for node in nodes for token in self.spans[node]]

    def step_nodes(self) -> list[int]:
        """The node of every step of every trace, in order; a shared step comes once for each trace."""
        return [node for path in self.paths for node in path[1:]]

    def index(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def offsets(self, lengths: Iterable[int]) -> Tensor:
        return self.index([0, *accumulate(lengths)])


def pack(traces: Sequence[Segments], budget: int) -> list[list[int]]:
    """Group trace numbers so that each group's tree has at most `budget` tokens, relatives together.

    A trace longer than the budget is grouped only with traces that add no token to it.
    """
    groups: list[list[int]] = []
    root, used = _Node(), 0
    for number in sorted(range(len(traces)), key=lambda i: [tuple(segment) for segment in traces[i]]):
        _, added = root.extend(traces[number])
        if not groups or (added and used + added > budget):
            groups.append([])
            root, used = _Node(), 0
            _, added = root.extend(traces[number])
        groups[-1].append(number)
        used += added
    return groups
