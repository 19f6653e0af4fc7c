"""A policy that samples from a transformers model in this process."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prm.model.backbone import Backbone
from prm.model.cache import PagedCache
from prm.model.loading import context_length, find_device, load_language_model
from prm.model.precision import pack_weights, weight_dtype
from prm.model.spreading import devices_for, free_bytes, spread
from prm.policies.base import ALTERNATIVES, TAIL_TOKENS, Completion, Request, SamplingConfig, Token
from prm.policies.decoding import Decoder, PagedDecoder, PlainDecoder, check_plain_decoding, choose, nucleus
from prm.policies.tokens import PolicyCodec
from prm.text.marks import closes_thinking
from prm.text.messages import prompt_text

log = logging.getLogger(__name__)

MOST_AT_ONCE = 256
ROWS_SHARE = 0.4  # of the free memory
SKIPPED = Completion("", "length", skipped=True)


@dataclass(eq=False)
class _Row:
    request: Request
    number: int  # of the request
    sample: int
    prefix: tuple[int, ...]
    room: int  # for new tokens
    draws: np.ndarray = field(init=False)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    # For each of its last tokens: the likeliest ids, and their log-probabilities.
    likeliest: deque[tuple[list[int], list[float]]] = field(default_factory=lambda: deque(maxlen=TAIL_TOKENS))


class LocalPolicy:
    """Each row draws from its own random stream, so a sample does not depend on its batch."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: SamplingConfig
    ) -> None:
        self.model = model
        self.codec = PolicyCodec.of(model, tokenizer, config.chat_template_kwargs)
        self.config = config
        self._backbone = Backbone(model)
        self.cache = PagedCache(self._backbone, config.cache_mb)
        self._context = context_length(model)
        self._end = self.codec.ends
        self._warned = False
        self._tail_text = lru_cache(maxsize=2**16)(self.codec.decode)
        if not self._backbone.uses_tree:
            check_plain_decoding(model)

    @classmethod
    def load(cls, name: str | Path, config: SamplingConfig, verbatim: bool = False) -> Self:
        device = find_device(config.device)
        dtype = weight_dtype(config.precision, device, name)
        # Rounding a model that is stored in fp32 could undo a light tuning.
        as_stored = config.precision == "auto" and dtype != torch.float32
        model, tokenizer = load_language_model(name, "auto" if as_stored else dtype)
        spread(model, devices_for(model, device, config.device))
        policy = cls(model, tokenizer, config)
        pack_weights(policy._backbone, model)
        if verbatim:
            policy.codec.take_prompts_verbatim()
        return policy

    def generate(
        self, requests: Sequence[Request], done: Callable[[int], None] | None = None
    ) -> list[list[Completion]]:
        self.model.eval()
        rows = list[_Row]()
        completions = [[SKIPPED] * request.n for request in requests]
        for number, request in enumerate(requests):
            if own := self._rows(request, number):
                rows += own
            elif not self._warned:
                self._warned = True
                log.warning(
                    "Input that does not fit the policy's context of %d tokens counts as cut off, such as "
                    "%r.",
                    self._context,
                    prompt_text(request.prompt)[:60],
                )
        paged, plain = list[_Row](), list[_Row]()
        for row in rows:
            (paged if self._is_paged(row) else plain).append(row)
        paged.sort(key=lambda row: row.prefix)  # relatives together; a request's rows stay in order
        size = self._paged_size(paged)
        try:
            # Rows join once a quarter of the places are free, since reading their prefixes takes a pass.
            for batches in (
                (PagedDecoder(self.cache), deque(paged), size, 3 * size // 4),
                self._plain_batches(plain),
            ):
                self._backbone.release()
                for finished in self._sample(*batches):
                    for row in finished:
                        completions[row.number][row.sample] = self._completion(row)
                    if done and finished:
                        done(len(finished))
        finally:
            self._backbone.release()
        return completions

    def forget(self) -> None:
        self.cache.forget()

    def _rows(self, request: Request, number: int) -> list[_Row]:
        """None if its input does not fit."""
        prefix = tuple(self.codec.input_ids(request.prompt, request.prefix))
        room = min(self.config.limit(request), self._context - len(prefix))
        return [_Row(request, number, sample, prefix, room) for sample in range(request.n) if room > 0]

    def _is_paged(self, row: _Row) -> bool:
        return self._backbone.takes_tree(len(row.prefix) + row.room)

    def _plain_batches(self, rows: list[_Row]) -> tuple[Decoder, deque[_Row], int, int]:
        rows = sorted(rows, key=lambda row: len(row.prefix))  # less padding
        # Where the rotary embedding depends on the length, the longest row would set it for all.
        alone = any(len(row.prefix) + row.room > self._backbone.family.rope_limit for row in rows)
        return PlainDecoder(self.model), deque(rows), 1 if alone else self._plain_size(rows), 0

    def _paged_size(self, rows: list[_Row]) -> int:
        """As many rows as would fit twice the cache, if none ended early, and no more than fit memory."""
        if self.config.batch_size or not rows:
            return self.config.fewest_at_once
        longest = max(len(row.prefix) / row.request.n + row.room for row in rows) * self._backbone.token_bytes
        wanted = max(int(2 * self.cache.capacity / longest), self.config.fewest_at_once)
        return min(wanted, MOST_AT_ONCE, self._fitting(longest))

    def _plain_size(self, rows: list[_Row]) -> int:
        """Here each row has a copy of its prefix, and all prefixes pass through a layer at once."""
        if self.config.batch_size or not rows:
            return self.config.fewest_at_once
        config, prefix = self.model.config.get_text_config(), len(rows[-1].prefix)
        width = config.hidden_size * self.model.dtype.itemsize
        cached = 2 * width * len(self._backbone.family.windows) * (prefix + max(row.room for row in rows))
        return min(self.config.fewest_at_once, self._fitting(cached + prefix * (32 * width + 4 * prefix)))

    def _fitting(self, row_bytes: float) -> int:
        devices = {weight.device for weight in self.model.parameters()}
        return max(1, int(ROWS_SHARE * len(devices) * min(map(free_bytes, devices)) / row_bytes))

    @torch.inference_mode()
    def _sample(self, decoder: Decoder, waiting: deque[_Row], most: int, fewest: int) -> Iterator[list[_Row]]:
        """After each token, the rows that it finished. Others join when at most `fewest` are running."""
        running: list[_Row] = []
        stream = lru_cache(maxsize=1)(_uniforms)
        while waiting or running:
            if waiting and len(running) <= fewest:
                new = [waiting.popleft() for _ in range(min(len(waiting), most - len(running)))]
                lines = {prefix: self.codec.lines(prefix) for prefix in {row.prefix for row in new}}
                decoder.add([lines[row.prefix] for row in new])
                for row in new:
                    row.draws = stream(row.request.seed, row.request.n, self.config.max_new_tokens)[
                        row.sample
                    ]
                running += new
            if any(row.request.tail for row in running):
                values, ids = decoder.logits.log_softmax(-1).topk(ALTERNATIVES)
                for row, top in zip(running, zip(ids.tolist(), values.tolist(), strict=True), strict=True):
                    row.likeliest.append(top)
            tokens, logprobs = choose(
                self._tempered(decoder.logits, [row.request for row in running]),
                [row.draws.item(len(row.ids)) for row in running],
                [row.request.greedy for row in running],
            )
            kept, finished = [], []
            for place, (row, token, logprob) in enumerate(zip(running, tokens, logprobs, strict=True)):
                row.ids.append(token)
                row.logprobs.append(logprob)
                if token in self._end or len(row.ids) == row.room or self._paused(row):
                    del row.draws
                    finished.append(row)
                else:
                    kept.append(place)
            running = [running[place] for place in kept]
            decoder.advance(kept, [tokens[place] for place in kept])
            yield finished

    def _tempered(self, logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        temperatures = [request.temperature or self.config.temperature for request in requests]
        if len(set(temperatures)) == 1:
            logits.div_(temperatures[0])
        else:
            logits.div_(logits.new_tensor(temperatures)[:, None])
        if narrowed := [place for place, request in enumerate(requests) if request.top_p < 1]:
            logits[narrowed] = nucleus(logits[narrowed], [requests[place].top_p for place in narrowed])
        return logits

    def _paused(self, row: _Row) -> bool:
        """A mark has no more tokens than bytes."""
        for mark in (row.request.pause, *row.request.stop):
            if mark and mark in self._tail_text(tuple(row.ids[-len(mark.encode()) :])):
                return True
        return False

    def _completion(self, row: _Row) -> Completion:
        request, ids = row.request, row.ids
        text = self.codec.continuation(row.prefix, ids) if request.prefix else self.codec.decode(ids)
        opened = self.codec.template.opens_thinking(request.prompt)
        return Completion(
            text=text,
            finish_reason="stop" if ids[-1] in self._end else "pause" if len(ids) < row.room else "length",
            prompt_ids=row.prefix,
            token_ids=ids,
            logprobs=row.logprobs,
            tokens=len(ids),
            thinking=opened and not closes_thinking(request.prefix + text),
            opened=opened,
            message=self.codec.template.read(request.prompt, request.prefix + text),
            tail=self._tail(row) if request.tail else (),
            prompt_tokens=0 if row.sample else len(row.prefix),
        )

    def _tail(self, row: _Row) -> list[Token]:
        def text(token: int) -> str:
            return self._tail_text((token,))

        return [
            Token(text(token), list(zip(map(text, ids), values, strict=True)))
            for token, (ids, values) in zip(row.ids[-TAIL_TOKENS:], row.likeliest, strict=True)
        ]


def _uniforms(seed: int, samples: int, tokens: int) -> np.ndarray:
    return np.random.default_rng(seed).random((samples, tokens), np.float32)
