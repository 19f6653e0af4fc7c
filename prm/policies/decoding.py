"""Next-token logits for a batch of rows that grow by one token at a time, and leave once they finish."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from prm.errors import InputError, PRMError
from prm.model.cache import Page, PagedCache, last_states, slots_of
from prm.model.families import family_of
from prm.model.pool import Slots
from prm_kernels import Segments, SlotTable
from prm_kernels.cores import share_cores
from prm_kernels.ops.layout import upload

PREFIX_BATCH_TOKENS = 4096
# A row takes its slots so many at a time, so that they lie together.
ROW_SLOTS = 16


class Decoder(Protocol):
    logits: Tensor  # [rows, vocabulary]

    def add(self, prefixes: Sequence[Segments]) -> None:
        """New rows, after the others."""
        ...

    def advance(self, kept: Sequence[int], tokens: Sequence[int]) -> None:
        """Row `kept[i]` becomes row i and gets `tokens[i]`; the other rows leave."""
        ...


class _Row:
    def __init__(self, pages: list[Page], slots: np.ndarray) -> None:
        self.pages, self.slots = pages, slots
        self.start = self.length = len(slots)
        self._own: list[Slots] = []

    def grow(self) -> np.ndarray:
        """The slots of all its tokens, with one more."""
        if self.length == len(self.slots):
            self._own.append(self.pages[0].tokens.pool.take(ROW_SLOTS))
            self.slots = np.concatenate([self.slots, self._own[-1].numbers])
        self.length += 1
        return self.slots[: self.length]


class PagedDecoder:
    """Prefixes are read through the paged cache, and rows grow in its pool. Rows may join at any time."""

    logits: Tensor

    def __init__(self, cache: PagedCache) -> None:
        self._cache, self._backbone = cache, cache.backbone
        self._rows: list[_Row] = []

    def add(self, prefixes: Sequence[Segments]) -> None:
        numbers = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
        readings = [one for batch in self._cache.read(list(numbers), PREFIX_BATCH_TOKENS) for one in batch]
        paths = [
            [p for pages in one.segments for p in pages] for one in sorted(readings, key=lambda r: r.number)
        ]
        slots, sources = list(map(slots_of, paths)), [numbers[prefix] for prefix in prefixes]
        logits = self._backbone.logits(last_states([path[-1] for path in paths]))
        logits = logits.index_select(0, upload(torch.tensor(sources), logits.device))
        self.logits = torch.cat([self.logits, logits]) if self._rows else logits
        self._rows += [_Row(paths[source], slots[source]) for source in sources]

    def advance(self, kept: Sequence[int], tokens: Sequence[int]) -> None:
        rows = self._rows = [self._rows[number] for number in kept]
        if not rows:
            return
        slots = torch.from_numpy(np.concatenate([row.grow() for row in rows]))
        inputs = torch.from_numpy(np.array([tokens, [row.length - 1 for row in rows]], np.int64))
        groups = [list(group) for _, group in groupby(rows, lambda row: row.pages[-1].number)]
        shared = [(len(group), group[0].start) for group in groups]
        table = SlotTable(slots, torch.ones_like(inputs[1]), inputs[1] + 1, shared)
        ids, positions = upload(inputs, self.logits.device)
        with self._cache.recovering():
            hidden = self._backbone.infer(ids, positions, rows[0].pages[0].tokens.pool, table)
        self.logits = self._backbone.logits(hidden)


class PlainDecoder:
    """For models that cannot take a prefix tree: equal prefixes are read once, then copied for each row."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._rope_limit = model, family_of(model.config).rope_limit

    def add(self, prefixes: Sequence[Segments]) -> None:
        """Only once the rows before them have all left."""
        model, self._cache = self._model, None
        flat = [tuple(token for segment in prefix for token in segment) for prefix in prefixes]
        distinct = {prefix: number for number, prefix in enumerate(dict.fromkeys(flat))}
        width = max(map(len, distinct))
        inputs = torch.tensor([(-1,) * (width - len(p)) + p for p in distinct], device=model.device)
        self._mask, self._ids = (inputs >= 0).long(), inputs.clamp(min=0)
        self._source: Tensor | None = torch.tensor([distinct[p] for p in flat], device=model.device)
        self.logits = self._forward(self._ids)[self._source]

    def advance(self, kept: Sequence[int], tokens: Sequence[int]) -> None:
        if not kept:
            return
        rows, ids = upload(torch.tensor([kept, tokens]), self._mask.device)
        if self._source is not None or len(kept) < len(self._mask):
            source = rows if self._source is None else self._source[rows]
            assert self._cache is not None
            self._cache.reorder_cache(source)
            self._mask, self._ids, self._source = self._mask[source], self._ids[source], None
        self._mask = torch.cat([self._mask, torch.ones_like(ids[:, None])], dim=1)
        self._ids = torch.cat([self._ids, ids[:, None]], dim=1)
        if self._ids.shape[1] == self._rope_limit + 1:  # here the rotary embedding changes for every token
            self._cache = None
        self.logits = self._forward(self._ids if self._cache is None else ids[:, None])

    def _forward(self, inputs: Tensor) -> Tensor:
        share_cores()
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        output = self._model(
            inputs,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        return output.logits[:, -1].float()


def nucleus(logits: Tensor, top_p: Sequence[float]) -> Tensor:
    """Each row keeps the fewest of its likeliest tokens whose probabilities reach its `top_p`."""
    ordered = logits.sort(descending=True).values
    kept = (ordered.softmax(-1).cumsum(-1) < logits.new_tensor(top_p)[:, None]).sum(-1, keepdim=True)
    return logits.masked_fill(logits < ordered.gather(1, kept.clamp(max=logits.shape[1] - 1)), -math.inf)


def choose(logits: Tensor, draws: Sequence[float], greedy: Sequence[bool]) -> tuple[list[int], list[float]]:
    """Each row's token and its log-probability, found by inverting the distribution at a uniform draw.

    It is a decoding step's one wait for a GPU.
    """
    logprobs = logits.log_softmax(-1)
    cumulative = logprobs.exp().cumsum_(-1)
    targets = (1 - upload(torch.tensor(draws), logits.device)[:, None]) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets).clamp_(max=logits.shape[1] - 1)
    if any(greedy):
        tokens = logprobs.argmax(-1, keepdim=True).where(
            upload(torch.tensor(greedy), logits.device)[:, None], tokens
        )
    # fp32 holds any vocabulary's ids exactly.
    ids, values = torch.cat([tokens.float(), logprobs.gather(1, tokens)], 1).T.tolist()
    if any(map(math.isnan, values)):
        raise PRMError("The policy's probabilities are not finite: its weights are broken.")
    return list(map(int, ids)), values


@torch.no_grad()
def check_plain_decoding(model: PreTrainedModel) -> None:
    """Refuse a model whose cache or padding works another way, before it samples from a wrong context."""
    training, tolerance = model.training, 0.01 if model.dtype == torch.float32 else 0.1
    model.eval()
    try:
        decoder = PlainDecoder(model)
        decoder.add([[(1, 2, 3)], [(4,)]])
        decoder.advance([1], [5])
        expected = model(torch.tensor([[4, 5]], device=model.device)).logits[:, -1].float()
        works = bool((decoder.logits - expected).norm() <= tolerance * expected.norm())
    except (AttributeError, TypeError, RuntimeError):
        works = False
    model.train(training)
    if not works:
        raise InputError(
            f"{type(model).__name__} cannot be sampled in process. Run it in an OpenAI-compatible server, "
            "such as vLLM, and give that server's URL."
        )
