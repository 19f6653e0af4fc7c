"""Next-token logits for a batch of rows that grow by one token at a time, and leave once they finish."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prm.errors import InputError
from prm.model.cache import SegmentCache
from prm_kernels import Segments

PREFIX_BATCH_TOKENS = 4096


class Decoder(Protocol):
    logits: Tensor  # [rows, vocabulary]

    def advance(self, kept: Tensor, tokens: Tensor) -> None:
        """Row `kept[i]` becomes row i and gets `tokens[i]`; the other rows leave."""
        ...


class SharedDecoder:
    """Prefixes are read through the segment cache, and the rows of one prefix attend to one copy of it.

    Rows sit on groups of equal length, each with one prefix, so that one product serves them all.
    """

    def __init__(self, cache: SegmentCache, prefixes: Sequence[Segments]) -> None:
        self._backbone = cache.backbone
        self._length = math.ceil(len(prefixes) / len(set(prefixes)))
        seen: Counter[Segments] = Counter()
        groups: dict[tuple[Segments, int], int] = {}
        places = []
        for prefix in prefixes:
            turn, slot = divmod(seen[prefix], self._length)
            seen[prefix] += 1
            places.append((groups.setdefault((prefix, turn), len(groups)), slot))

        traces = [prefix for prefix, _ in groups]
        read = {r.number: r.entries for batch in cache.read(traces, PREFIX_BATCH_TOKENS) for r in batch}
        sample = read[0][0].memory
        sizes = [sum(map(len, trace)) for trace in traces]
        # Both are [layers, 2, groups or rows, kv heads, tokens, dim].
        layers, _, heads, dim = sample.shape[1:]
        self._shared = sample.new_zeros(layers, 2, len(traces), heads, max(sizes), dim)
        self._own = sample.new_empty(layers, 2, len(prefixes), heads, 16, dim)
        for group, size in enumerate(sizes):
            self._shared[:, :, group, :, :size] = torch.cat([e.memory for e in read[group]]).movedim(0, 3)

        device = sample.device
        self._bench, self._seat = torch.tensor(places, device=device).unbind(1)
        lengths = torch.tensor(sizes, device=device)
        self._padding = torch.arange(max(sizes), device=device) >= lengths[:, None, None, None]
        self._start = lengths[self._bench]
        self._steps = 0
        states = torch.stack([read[group][-1].state for group in range(len(traces))])
        self.logits = self._backbone.logits(states)[self._bench]

    def advance(self, kept: Tensor, tokens: Tensor) -> None:
        if len(kept) < len(self._bench):
            self._drop_rows(kept)
        if self._steps == self._own.shape[4]:
            used = self._own[:, :, : len(kept)]
            self._own = used.new_empty(*used.shape[:4], 2 * self._steps, used.shape[5])
            self._own[..., : self._steps, :] = used
        self.logits = self._backbone.logits(
            self._backbone.run(tokens, self._start + self._steps, self._attend)
        )
        self._steps += 1

    def _drop_rows(self, kept: Tensor) -> None:
        (moved,) = (kept != torch.arange(len(kept), device=kept.device)).nonzero(as_tuple=True)
        self._own[:, :, moved, :, : self._steps] = self._own[:, :, kept[moved], :, : self._steps]
        self._bench, self._seat, self._start = self._bench[kept], self._seat[kept], self._start[kept]
        taken, renumbered = self._bench.unique(return_inverse=True)
        if 2 * len(taken) <= len(self._padding):  # not sooner, since this copies every prefix
            self._shared, self._padding, self._bench = (
                self._shared[:, :, taken],
                self._padding[taken],
                renumbered,
            )

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        own = self._own[layer, :, : len(q), :, : self._steps + 1]
        own[0, :, :, -1], own[1, :, :, -1] = k, v
        q = (q * (scale or q.shape[2] ** -0.5)).unflatten(1, (k.shape[1], -1))
        own_output, own_lse = _attention(q, own[0], own[1], None)

        seated = q.new_zeros(len(self._padding), q.shape[1], self._length, *q.shape[2:])
        seated[self._bench, :, self._seat] = q
        shared_output, shared_lse = (
            part.unflatten(2, (self._length, -1))[self._bench, :, self._seat]
            for part in _attention(
                seated.flatten(2, 3), self._shared[layer, 0], self._shared[layer, 1], self._padding
            )
        )
        # One softmax over both parts weighs them by their sums.
        return own_output.lerp(shared_output, (shared_lse - own_lse).sigmoid().to(q.dtype)).flatten(1, 2)


def _attention(query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output, and the scores' log-sum-exp."""
    scores = (query @ key.mT).float()
    if padding is not None:
        scores.masked_fill_(padding, -math.inf)
    weights = scores.softmax(-1)
    lse = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(value.dtype) @ value, lse


class PlainDecoder:
    """For models that cannot take a prefix tree: equal prefixes are read once, then copied for each row."""

    def __init__(self, model: PreTrainedModel, prefixes: Sequence[tuple[int, ...]]) -> None:
        self._model, self._cache = model, None
        distinct = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
        width = max(map(len, distinct))
        inputs = torch.tensor([(-1,) * (width - len(p)) + p for p in distinct], device=model.device)
        self._mask = (inputs >= 0).long()
        self._source: Tensor | None = torch.tensor([distinct[p] for p in prefixes], device=model.device)
        self.logits = self._forward(inputs.clamp(min=0))[self._source]

    def advance(self, kept: Tensor, tokens: Tensor) -> None:
        if self._source is not None or len(kept) < len(self._mask):
            source = kept if self._source is None else self._source[kept]
            assert self._cache is not None
            self._cache.reorder_cache(source)
            self._mask, self._source = self._mask[source], None
        self._mask = torch.cat([self._mask, torch.ones_like(tokens[:, None])], dim=1)
        self.logits = self._forward(tokens[:, None])

    def _forward(self, inputs: Tensor) -> Tensor:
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


@torch.no_grad()
def check_plain_decoding(model: PreTrainedModel) -> None:
    """Refuse a model whose cache or padding works another way, before it samples from a wrong context."""
    training, tolerance = model.training, 0.01 if model.dtype == torch.float32 else 0.1
    model.eval()
    try:
        decoder = PlainDecoder(model, [(1, 2, 3), (4,)])
        decoder.advance(*torch.tensor([[1], [5]], device=model.device))
        expected = model(torch.tensor([[4, 5]], device=model.device)).logits[:, -1].float()
        works = bool((decoder.logits - expected).norm() <= tolerance * expected.norm())
    except (AttributeError, TypeError, RuntimeError):
        works = False
    model.train(training)
    if not works:
        raise InputError(f"{type(model).__name__} cannot be sampled in process. Serve it, and give its URL.")
