"""Scoring in this process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from prm.data.records import prompt_text
from prm.data.steps import step_spans
from prm.model.checkpoint import Checkpoint
from prm.model.encoder import Encoder
from prm.model.folders import content_hash, find_checkpoint
from prm.model.loading import context_length, default_device
from prm.scoring import (
    Aggregate,
    Failed,
    Failure,
    Item,
    Items,
    Scored,
    Scores,
    Usage,
    as_items,
    first_below,
)
from prm_kernels import Segments, TreePlan, pack


@dataclass(frozen=True)
class Encoded:
    segments: Segments
    spans: list[tuple[int, int]] | None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.segments))


class Scorer:
    def __init__(self, checkpoint: Checkpoint, version: str, batch_tokens: int = 4096) -> None:
        self.model = checkpoint.model
        self.spec = checkpoint.spec
        self.version = version
        self.batch_tokens = batch_tokens
        self.encoder = Encoder(checkpoint.tokenizer, checkpoint.spec.template)
        self.max_tokens = context_length(checkpoint.model.backbone.model)

    @classmethod
    def load(cls, model: str | Path, *, device: str | None = None, batch_tokens: int = 4096) -> Self:
        """Load a checkpoint from a folder or the Hub, onto a GPU if there is one."""
        folder = find_checkpoint(model)
        checkpoint = Checkpoint.load(folder)
        checkpoint.merge_adapter()
        checkpoint.model.to(device or default_device()).eval()
        return cls(checkpoint, content_hash(folder), batch_tokens)

    def score(self, items: Items, aggregate: Aggregate = "min") -> Scores:
        encoded = [self.encode(item) for item in as_items(items, aggregate)]
        return Scores.collect(self.version, self.score_encoded(encoded, aggregate))

    def encode(self, item: Item) -> Encoded | Failed:
        spans, steps = None, item.steps
        if item.response is not None:
            spans = step_spans(item.response, self.spec.split)
            steps = [item.response[start:stop] for start, stop in spans]
        if not steps:
            return Failed(error=Failure(code="no_steps", message="The trace has no steps."))
        try:
            "".join([prompt_text(item.prompt), *steps]).encode()
        except UnicodeEncodeError:
            return Failed(
                error=Failure(code="invalid_text", message="The text holds half of a surrogate pair.")
            )
        encoded = Encoded(self.encoder.encode(item.prompt, steps), spans)
        if encoded.tokens > self.max_tokens:
            message = f"The trace has {encoded.tokens} tokens; the model reads at most {self.max_tokens}."
            return Failed(error=Failure(code="too_long", message=message))
        return encoded

    @torch.no_grad()
    def score_encoded(
        self, entries: Sequence[Encoded | Failed], aggregate: Aggregate
    ) -> list[tuple[Scored | Failed, Usage]]:
        """Each entry's result and cost. A shared segment is charged to the first trace that needs it."""
        outcomes: dict[int, tuple[Scored | Failed, Usage]] = {
            number: (entry, Usage()) for number, entry in enumerate(entries) if isinstance(entry, Failed)
        }
        good = [(number, entry) for number, entry in enumerate(entries) if isinstance(entry, Encoded)]
        backbone = self.model.backbone
        for group in pack([entry.segments for _, entry in good], self.batch_tokens):
            batch = [good[i] for i in group]
            plan = TreePlan([entry.segments for _, entry in batch], backbone.model.device)
            output, _ = self.model(plan, aggregate, self.spec.temperature)
            scores = iter(output.scores.tolist())
            charged: set[int] = set()
            for (number, entry), path, reward in zip(batch, plan.paths, output.rewards.tolist(), strict=True):
                computed = sum(len(plan.spans[node]) for node in path if node not in charged)
                if backbone.shares(plan):
                    charged.update(path)
                result = self._result([next(scores) for _ in path[1:]], reward, entry)
                outcomes[number] = result, Usage(tokens=entry.tokens, computed_tokens=computed)
        return [outcomes[number] for number in range(len(entries))]

    def _result(self, scores: list[float], reward: float, entry: Encoded) -> Scored | Failed:
        if not all(map(math.isfinite, scores)):
            return Failed(error=Failure(code="not_finite", message="The model's output is not a number."))
        first_error = first_below(scores, self.spec.threshold)
        return Scored(scores=scores, reward=reward, first_error=first_error, spans=entry.spans)
