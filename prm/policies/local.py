"""A policy that samples from a transformers model in this process."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prm.errors import PRMError
from prm.model.backbone import Backbone
from prm.model.cache import SegmentCache
from prm.model.loading import context_length, find_device, load_language_model
from prm.model.precision import weight_dtype
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.decoding import Decoder, PlainDecoder, SharedDecoder, check_plain_decoding
from prm.policies.tokens import PolicyCodec
from prm.text.marks import closes_thinking
from prm.text.messages import prompt_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Row:
    request: int
    sample: int
    prefix: tuple[int, ...]


class LocalPolicy:
    """Each row draws from its own random stream, so a sample does not depend on its batch."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: SamplingConfig
    ) -> None:
        self.model = model
        self.codec = PolicyCodec.of(model, tokenizer, config.chat_template_kwargs)
        self.config = config
        self._backbone = Backbone(model)
        self.cache = SegmentCache(self._backbone, config.cache_mb * 2**20)
        self._context = context_length(model)
        self._end = self.codec.ends
        self._warned = False
        self._tail_text = lru_cache(maxsize=2**16)(self.codec.decode)
        # Where the rotary embedding depends on the length, the longest row would set it for all.
        self._batch_size = 1 if self._backbone.family.length_dependent else config.batch_size
        if not self._backbone.uses_tree:
            check_plain_decoding(model)

    @classmethod
    def load(cls, name: str | Path, config: SamplingConfig, verbatim: bool = False) -> Self:
        device = find_device(config.device)
        dtype = weight_dtype(config.precision, device)
        # A merged adapter is stored in fp32, and rounding it would undo part of its training.
        as_stored = config.precision == "auto" and dtype != torch.float32
        model, tokenizer = load_language_model(name, "auto" if as_stored else dtype)
        policy = cls(model.to(device), tokenizer, config)
        if verbatim:
            policy.codec.take_prompts_verbatim()
        return policy

    def generate(
        self, requests: Sequence[Request], done: Callable[[int], None] | None = None
    ) -> list[list[Completion]]:
        self.model.eval()
        rows = []
        completions: list[list[Completion]] = [[] for _ in requests]
        for number, request in enumerate(requests):
            prefix = tuple(self.codec.input_ids(request.prompt, request.prefix))
            if len(prefix) < self._context:
                rows += [_Row(number, sample, prefix) for sample in range(request.n)]
                continue
            completions[number] = [Completion("", "length")] * request.n
            if not self._warned:
                self._warned = True
                log.warning(
                    "Input that does not fit the policy's context of %d counts as cut off, such as %r.",
                    self._context,
                    prompt_text(request.prompt)[:60],
                )
        rows.sort(key=lambda row: len(row.prefix))  # less padding; a request's rows stay in order
        try:
            for start in range(0, len(rows), self._batch_size):
                batch = rows[start : start + self._batch_size]
                for row, completion in zip(batch, self._sample(batch, requests), strict=True):
                    completions[row.request].append(completion)
                if done:
                    done(len(batch))
        finally:
            self._backbone.release()
        return completions

    def forget(self) -> None:
        self.cache.clear()

    @torch.inference_mode()
    def _sample(self, rows: list[_Row], requests: Sequence[Request]) -> list[Completion]:
        device, limit = self.model.device, self.config.max_new_tokens
        draws = torch.from_numpy(_uniforms(rows, requests, limit)).to(device)
        greedy = torch.tensor([requests[row.request].greedy for row in rows], device=device)
        room = torch.tensor([self._room(row, requests[row.request]) for row in rows], device=device)
        marks = [requests[row.request].pause for row in rows]
        end = torch.tensor(self._end, dtype=torch.long, device=device)
        tokens = torch.full((len(rows), limit), -1, device=device)
        logprobs = torch.zeros(len(rows), limit, device=device)

        decoder = self._decoder([row.prefix for row in rows])
        running = torch.arange(len(rows), device=device)
        for step in range(limit):
            distribution = (decoder.logits / self.config.temperature).log_softmax(-1)
            chosen = choose(distribution, draws[running, step], greedy[running])
            tokens[running, step] = chosen
            logprobs[running, step] = distribution.gather(1, chosen[:, None])[:, 0]
            goes_on = ~torch.isin(chosen, end) & (room[running] > step + 1)
            if any(marks):
                goes_on &= ~self._paused(marks, running, tokens[:, : step + 1])
            kept = _close_gaps(goes_on)
            if not len(kept):
                break
            running = running[kept]
            decoder.advance(kept, chosen[kept])

        lengths = (tokens >= 0).sum(1).tolist()
        return [
            self._completion(row, requests[row.request], ids[:length], values[:length])
            for row, ids, values, length in zip(
                rows, tokens.tolist(), logprobs.tolist(), lengths, strict=True
            )
        ]

    def _room(self, row: _Row, request: Request) -> int:
        return min(self.config.limit(request), self._context - len(row.prefix))

    def _paused(self, marks: list[str | None], running: Tensor, tokens: Tensor) -> Tensor:
        """A mark has no more tokens than bytes."""
        tails = tokens[running, -max(len(mark.encode()) for mark in marks if mark) :].tolist()
        rows = zip((marks[row] for row in running.tolist()), tails, strict=True)
        found = [mark is not None and mark in self._tail_text(tuple(tail)) for mark, tail in rows]
        return torch.tensor(found, device=running.device)

    def _decoder(self, prefixes: list[tuple[int, ...]]) -> Decoder:
        if self._backbone.takes_tree(max(map(len, prefixes)) + self.config.max_new_tokens):
            lines = {prefix: self.codec.lines(prefix) for prefix in set(prefixes)}
            return SharedDecoder(self.cache, [lines[prefix] for prefix in prefixes])
        self._backbone.release()
        return PlainDecoder(self.model, prefixes)

    def _completion(self, row: _Row, request: Request, ids: list[int], logprobs: list[float]) -> Completion:
        text = self.codec.continuation(row.prefix, ids) if request.prefix else self.codec.decode(ids)
        opened = self.codec.template.opens_thinking(request.prompt)
        early = len(ids) < self._room(row, request)
        return Completion(
            text=text,
            finish_reason="stop" if ids[-1] in self._end else "pause" if early else "length",
            prompt_ids=row.prefix,
            token_ids=ids,
            logprobs=logprobs,
            tokens=len(ids),
            thinking=opened and not closes_thinking(request.prefix + text),
            opened=opened,
        )


def _uniforms(rows: list[_Row], requests: Sequence[Request], count: int) -> np.ndarray:
    streams = {
        number: np.random.default_rng(requests[number].seed).random((requests[number].n, count), np.float32)
        for number in {row.request for row in rows}
    }
    return np.stack([streams[row.request][row.sample] for row in rows])


def _close_gaps(goes_on: Tensor) -> Tensor:
    """The rows that go on, the last of them in the places of finished ones, so that few rows move."""
    (rows,) = goes_on.nonzero(as_tuple=True)
    kept = torch.arange(len(rows), device=rows.device)
    kept[~goes_on[: len(rows)]] = rows[rows >= len(rows)]
    return kept


def choose(logprobs: Tensor, draws: Tensor, greedy: Tensor) -> Tensor:
    """Invert each row's cumulative distribution at its uniform draw."""
    cumulative = logprobs.exp().cumsum(-1)
    total = cumulative[:, -1:]
    if not total.isfinite().all():
        raise PRMError("The policy's probabilities are not finite: its weights are broken.")
    sampled = torch.searchsorted(cumulative, (1 - draws[:, None]) * total)[:, 0]
    return torch.where(greedy, logprobs.argmax(-1), sampled) if greedy.any() else sampled
