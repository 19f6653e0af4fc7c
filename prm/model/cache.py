"""The paged cache: what was computed for a trace is kept, so that one more step costs one step."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, count
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from prm.model.backbone import Backbone
from prm.model.pool import Pool, Slots
from prm.model.spreading import free_bytes
from prm_kernels import Segments, SlotTable, TreePlan, pack
from prm_kernels.ops.layout import segment_sums, upload
from prm_kernels.tree import by_prefix

if TYPE_CHECKING:
    from prm.model.heads.probe import ProbeHead

# A longer segment is cut, so that a growing step, or prompts that begin alike, can reuse their whole pages.
PAGE_TOKENS = 64
# Python's own share, rounded up: a page's objects, and a token id with its place in a tuple.
PAGE_BYTES = 1024
TOKEN_BYTES = 44
# The capacity unless one is given. On a CPU, the rest of the memory is not ours to fill.
CPU_BYTES = 2**30
GPU_SHARE = 1 / 5  # of what is free; a swap holds two models, and a batch needs room too

# The number of the page before, or -1, and the page's token ids.
_Key = tuple[int, tuple[int, ...]]
_STATE, _LOGPROB, _SUMS = 0, 1, 2


@dataclass(frozen=True, eq=False)
class Page:
    """Its memory is its own for as long as anything holds it, in the cache or not."""

    key: _Key
    number: int
    tokens: Slots  # keys and values
    end: Slots  # its last token's state, the log-probability of all its tokens, and a probe's sums

    def __len__(self) -> int:
        return len(self.key[1])


@dataclass(frozen=True)
class Reading:
    """One trace."""

    number: int
    segments: list[list[Page]]
    computed: int  # tokens; a shared page is charged to the first trace that needs it


def pages_of(trace: Segments) -> list[tuple[int, ...]]:
    return [tuple(one[at : at + PAGE_TOKENS]) for one in trace for at in range(0, len(one), PAGE_TOKENS)]


@torch.inference_mode()
def last_states(pages: Sequence[Page]) -> Tensor:
    """[pages, width]."""
    return _ends(pages, _STATE)


@torch.inference_mode()
def logprob_sums(segments: Sequence[Sequence[Page]]) -> Tensor:
    """[segments], none of which is a trace's first. The cache must keep log-probabilities."""
    return _added(segments, _LOGPROB)


@torch.inference_mode()
def probe_sums(segments: Sequence[Sequence[Page]]) -> Tensor:
    """[segments, sums], likewise. The cache must have a probe."""
    return _added(segments, _SUMS)


def slots_of(pages: Iterable[Page]) -> np.ndarray:
    return np.concatenate([page.tokens.numbers for page in pages])


class PagedCache:
    """Between calls it keeps `capacity` bytes, least recently used out first. Threads may share it.

    A page is always more recent than those that follow it, so a trace is dropped from its end.
    Nothing here waits for a GPU, so a caller that finds a state not finite must `drop` its trace.
    """

    def __init__(
        self,
        backbone: Backbone,
        megabytes: int | None = None,
        logprobs: bool = False,
        probe: "ProbeHead | None" = None,
        among: int = 1,
    ) -> None:
        """The memory is shared `among` so many caches."""
        self.backbone, self._among = backbone, among
        self.capacity = (CPU_BYTES if megabytes is None else megabytes * 2**20) // among
        self._follows_free_memory = megabytes is None and backbone.model.device.type == "cuda"
        self.hits = 0  # tokens that were found here
        self._logprobs, self._probe = logprobs or bool(probe), probe
        self._numbers = count()
        self._weights: object = None
        self._lock = threading.RLock()
        self._pages: OrderedDict[_Key, Page] = OrderedDict()
        self.clear()

    def forget(self) -> None:
        """Drop every page. A CPU's memory is kept for the next ones, since it is slow to touch afresh."""
        with self._lock:
            if self.backbone.model.device.type == "cpu":
                self._drop_pages()
            else:
                self.clear()

    def clear(self) -> None:
        """Drop every page, and give the memory back."""
        with self._lock:
            self._drop_pages()
            if self._follows_free_memory:  # anew, since a trainer or another model may have moved in
                self._tokens = self._ends = Pool(0)
                devices = {weight.device for weight in self.backbone.parameters()}
                self.capacity = int(GPU_SHARE * len(devices) * min(map(free_bytes, devices)) / self._among)
            share = self.capacity // (len(self.backbone.family.windows) or 1)
            self._tokens, self._ends = Pool(share), Pool(share // PAGE_TOKENS)

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Around writing. A pool that has failed to grow would try again at every later write."""
        try:
            yield
        except Exception:
            self.clear()
            raise

    def drop(self, trace: Segments) -> None:
        with self._lock:
            for page in self._find(pages_of(trace)):
                self.size -= self._size(self._pages.pop(page.key))

    def read(
        self, traces: Sequence[Segments], budget: int, backbone: Backbone | None = None
    ) -> Iterator[list[Reading]]:
        """Every trace, in batches of relatives with at most `budget` tokens that the cache lacks.

        Each thread gives a `backbone` of its own, with the same weights.
        """
        backbone, paged = backbone or self.backbone, list(map(pages_of, traces))
        if (weights := _versions(backbone)) != self._weights:
            self.clear()
            self._weights = weights
        groups = pack(paged, budget, lambda trace: len(self._find(trace)), self._schedule(paged))
        while True:
            with self._lock:  # or another thread could change what two relatives know of their prefix
                if not (group := next(groups, None)):
                    return
                pools, paths = (self._tokens, self._ends), [self._find(paged[number]) for number in group]
                self.hits += sum(len(page) for path in paths for page in path)
            with self.recovering():
                computed = self._complete(backbone, *pools, [paged[number] for number in group], paths)
            self._keep(paths)
            yield [
                Reading(n, _by_segment(traces[n], p), c)
                for n, p, c in zip(group, paths, computed, strict=True)
            ]

    def _drop_pages(self) -> None:
        self.size, self._oldest = 0, next(self._numbers)
        self._pages.clear()

    def _schedule(self, traces: Sequence[Segments]) -> list[int]:
        """Traces that are mostly here go first, and are dropped last.

        Otherwise a call slightly too large for the cache pushes each one out just before it is needed.
        """
        paths = [self._find(trace) for trace in traces]
        cold = [2 * sum(map(len, path)) <= sum(map(len, t)) for t, path in zip(traces, paths, strict=True)]
        order = sorted(by_prefix(traces), key=cold.__getitem__)
        self._keep([paths[number] for number in reversed(order)])
        return order

    def _find(self, trace: Segments) -> list[Page]:
        path: list[Page] = []
        for ids in trace:
            page = self._pages.get((path[-1].number if path else -1, tuple(ids)))
            if page is None:
                break
            path.append(page)
        return path

    @torch.inference_mode()
    def _complete(
        self, backbone: Backbone, tokens: Pool, ends: Pool, traces: list[Segments], paths: list[list[Page]]
    ) -> list[int]:
        """Extend each path to its whole trace, and return each one's cost."""
        computed = [0] * len(traces)
        pending = [i for i, trace in enumerate(traces) if len(paths[i]) < len(trace)]
        if not pending:
            return computed
        known = [len(paths[i]) for i in pending]
        plan = TreePlan([traces[i] for i in pending], backbone.model.device, known)
        pages: dict[int, Page] = {}
        for i, nodes in zip(pending, plan.paths, strict=True):
            path = paths[i]
            pages.update(zip(nodes, path, strict=False))
            for node, ids in zip(nodes[len(path) :], traces[i][len(path) :], strict=True):
                if node not in pages:
                    key = path[-1].number if path else -1, tuple(ids)
                    pages[node] = Page(key, next(self._numbers), tokens.take(len(ids)), ends.take(1))
                    computed[i] += len(ids)
                path.append(pages[node])
        self._compute(backbone, plan, pages)
        return computed

    def _compute(self, backbone: Backbone, plan: TreePlan, pages: dict[int, Page]) -> None:
        """Fill the pages of the nodes that are not known."""
        new = sorted(pages.keys() - plan.known)
        slots = torch.from_numpy(slots_of(pages[node] for node in (*new, *plan.known)))
        inputs = plan.input_ids, plan.position_ids, pages[0].tokens.pool, SlotTable.of(plan, slots)
        last, ends = plan.index([plan.ends[node] for node in new]), pages[0].end.pool
        places = {node: int(pages[node].end.numbers[0]) for node in new}
        if not self._logprobs:
            ends.write(_STATE, plan.index([*places.values()]), backbone.infer(*inputs, last))
            return
        with backbone.tapping(self._probe.layers if self._probe else ()) as taps:
            hidden = backbone.infer(*inputs)
        ends.write(_STATE, plan.index([*places.values()]), hidden.index_select(0, last))
        if plan.known:
            hidden = torch.cat([hidden, last_states([pages[node] for node in plan.known])])
        if not (later := [node for node in new if plan.predecessors[plan.spans[node].start] >= 0]):
            return
        logprobs, own = backbone.logprobs(plan, hidden, later), plan.index([places[node] for node in later])
        ends.write(_LOGPROB, own, logprobs.steps)
        if self._probe:
            rows = plan.index(tokens := plan.tokens(later))
            before = hidden[plan.index([plan.predecessors[token] for token in tokens])]
            states = [torch.cat(parts)[rows] for parts in taps]
            terms = self._probe.terms(backbone, plan.input_ids[rows], logprobs.tokens, before, states)
            ends.write(_SUMS, own, segment_sums(terms, plan.offsets(len(plan.spans[node]) for node in later)))

    def _keep(self, paths: list[list[Page]]) -> None:
        with self._lock:
            for path in paths:
                if path and (path[0].number < self._oldest or path[0].tokens.pool is not self._tokens):
                    continue  # it was begun before the cache was emptied
                room, fitting = self.capacity, []
                for page in path:
                    if (room := room - self._size(page)) < 0:
                        break  # it could not stay, so it should push nothing out
                    fitting.append(page)
                for page in reversed(fitting):
                    if page.key not in self._pages:
                        self._pages[page.key] = page
                        self.size += self._size(page)
                    self._pages.move_to_end(page.key)
            while self.size > self.capacity:
                self.size -= self._size(self._pages.popitem(last=False)[1])

    def _size(self, page: Page) -> int:
        return len(page) * (self._tokens.slot_bytes + TOKEN_BYTES) + self._page_bytes + PAGE_BYTES

    @property
    def _page_bytes(self) -> int:
        """Of a state, and of a probe's sums, which are in fp32. It must not change while pages are held."""
        state = self._ends.tensors[_STATE]
        return state.stride(0) * (state.itemsize + (4 * len(self._probe.layers) if self._probe else 0))


def _by_segment(trace: Segments, path: list[Page]) -> list[list[Page]]:
    stops = list(accumulate(-(-len(segment) // PAGE_TOKENS) for segment in trace))
    return [path[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _added(segments: Sequence[Sequence[Page]], number: int) -> Tensor:
    values = _ends([page for pages in segments for page in pages], number)
    return segment_sums(values, upload(torch.tensor([0, *accumulate(map(len, segments))]), values.device))


def _ends(pages: Sequence[Page], number: int) -> Tensor:
    tensor = pages[0].end.pool.tensors[number]
    places = torch.from_numpy(np.concatenate([page.end.numbers for page in pages]))
    return tensor.index_select(0, upload(places, tensor.device))


def _versions(model: nn.Module) -> object:
    """Differs once the weights have changed, but for writes that torch does not count, as through `.data`."""
    return [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in model.parameters()]
