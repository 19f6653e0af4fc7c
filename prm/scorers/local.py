"""Scoring in this process."""

import copy
import logging
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError

from prm.errors import InputError, VersionGone, describe
from prm.model.cache import SegmentCache
from prm.model.checkpoint import Checkpoint
from prm.model.config import ScorerConfig
from prm.model.detection import find_prm, model_version
from prm.model.encoder import Encoder
from prm.model.folders import is_local
from prm.model.loading import context_length, embedding_rows, find_device, require_whole
from prm.model.precision import PRECISIONS, place, weight_dtype
from prm.model.states import States
from prm.records import prompt_text
from prm.scorers.ranking import Candidates, Ranking, RankRequest
from prm.scoring import (
    Aggregate,
    Failed,
    Failure,
    Item,
    Items,
    ModelInfo,
    Scored,
    Scores,
    Usage,
    as_items,
    first_below,
    reward,
)
from prm.text import forms
from prm.text.marks import after_thinking
from prm.text.steps import step_spans
from prm_kernels import Segments, StepScores, TreePlan

log = logging.getLogger(__name__)

MOST_CHARACTERS_A_TOKEN = 32  # ordinary text has about four


@dataclass(frozen=True)
class Encoded:
    segments: Segments
    spans: list[tuple[int, int]] | None
    ends: bool = False  # the last segment is the response's end, and no step
    unanswered: bool = False  # it is finished, and says nothing after its reasoning

    @property
    def tokens(self) -> int:
        return sum(map(len, self.segments))


# Some traces' numbers, their scores, and the tokens computed for each.
_Batch = tuple[list[int], StepScores, list[int]]


class Scorer:
    def __init__(self, checkpoint: Checkpoint, version: str, config: ScorerConfig, name: str = "") -> None:
        self.model = checkpoint.model
        self.spec = checkpoint.spec
        self.model_version, self._name = version, name
        self.config = config
        rows = embedding_rows(checkpoint.model.backbone.model)
        self.encoder = Encoder(checkpoint.tokenizer, checkpoint.spec.template, rows)
        self.max_tokens = context_length(checkpoint.model.backbone.model)
        self.cache = SegmentCache(
            self.model.backbone, config.cache_mb * 2**20, self.spec.head.kind == "likelihood"
        )
        self._lock = threading.Lock()

    @classmethod
    def load(cls, model: str | Path, **settings: Any) -> Self:
        """Load one of our checkpoints or a public PRM, from a folder or the Hub.

        The settings are `ScorerConfig`'s: `device`, `precision`, `micro_batch_tokens`, `cache_mb`, `family`
        and `separator`.
        """
        if isinstance(settings.get("device"), torch.device):
            settings["device"] = str(settings["device"])
        try:
            config = ScorerConfig(**settings)
        except ValidationError as error:
            raise InputError(describe(error)) from None
        device = find_device(config.device)
        folder = find_prm(model, config)
        dtype = weight_dtype(config.precision, device)
        checkpoint = Checkpoint.load(folder, dtype, config)
        require_whole(checkpoint.model, model)
        if dtype == torch.float32:  # half precision would round much of an adapter away
            checkpoint.merge_adapter()
        place(checkpoint.model.eval(), device, config.precision)
        return cls(
            checkpoint,
            model_version(folder, config),
            config,
            Path(model).name if is_local(model) else str(model),
        )

    def score(
        self, items: Items, aggregate: Aggregate = "min", *, model_version: str | None = None
    ) -> Scores:
        if model_version not in (None, self.model_version):
            raise VersionGone(f"This scorer holds the model {self.model_version}, and not {model_version}.")
        encoded = [self.encode(item) for item in as_items(items, aggregate)]
        return Scores.collect(self.model_version, self.score_encoded(encoded, aggregate))

    def rank(
        self,
        prompt: Any,
        candidates: Candidates,
        aggregate: Aggregate = "min",
        *,
        model_version: str | None = None,
    ) -> Ranking:
        """Choose among solutions of one problem: by the best reward, and by a vote weighted with rewards."""
        request = RankRequest.of(prompt, candidates, aggregate)
        return Ranking.of(
            request.candidates, self.score(request.items(), aggregate, model_version=model_version)
        )

    def info(self) -> ModelInfo:
        dtype = self.model.backbone.model.dtype
        return ModelInfo(
            model_version=self.model_version,
            name=self._name,
            head=self.spec.head.kind,
            max_tokens=min(self.max_tokens, 2**31),
            precision="int8" if self.config.precision == "int8" else PRECISIONS[dtype],
            judges_end=bool(self.encoder.end),
            **self.spec.model_dump(include={"split", "threshold", "temperature"}),
        )

    def twin(self) -> Self:
        """For another thread, which then need not wait for this one. They share the weights and the cache."""
        plain = (value for module in self.model.modules() for value in vars(module).values())
        shared = [
            *self.model.parameters(),
            *self.model.buffers(),
            *filter(torch.is_tensor, plain),
            self.cache,
        ]
        return copy.deepcopy(self, {id(one): one for one in shared} | {id(self._lock): threading.Lock()})

    def forget(self) -> None:
        """Empty the cache."""
        with self._lock:
            self.cache.clear()

    def encode(self, item: Item) -> Encoded | Failed:
        spans, steps = None, item.steps
        if failed := self.beyond_reading(
            len(prompt_text(item.prompt)) + sum(map(len, steps or [item.response or ""]))
        ):
            return failed
        if item.response is not None:
            spans = step_spans(item.response, self.spec.split)
            steps = self.encoder.steps_of(item.response, spans)
        if not steps:
            return Failed(error=Failure(code="no_steps", message="The trace has no steps."))
        try:
            "".join([prompt_text(item.prompt), *steps]).encode()
        except UnicodeEncodeError:
            return Failed(
                error=Failure(code="invalid_text", message="The text holds half of a surrogate pair.")
            )
        end = [self.encoder.end] if item.finished and self.encoder.end else []
        if item.finished and not end:
            _warn_of_no_end(self.model_version)
        unanswered = item.finished and item.response is not None and not self._said(item.response).strip()
        try:
            segments = self.encoder.encode(item.prompt, steps) + end
        except InputError as error:
            return Failed(error=Failure(code="invalid_text", message=str(error)))
        return self.within_context(Encoded(segments, spans, bool(end), unanswered))

    def _said(self, response: str) -> str:
        return forms.parse(response).said if self.spec.split.startswith("tags") else after_thinking(response)

    def beyond_reading(self, characters: int) -> Failed | None:
        """Text that is surely too long is not worth tokenising."""
        if characters <= MOST_CHARACTERS_A_TOKEN * self.max_tokens:
            return None
        message = f"The trace has {characters} characters; the model reads at most {self.max_tokens} tokens."
        return Failed(error=Failure(code="too_long", message=message))

    def within_context(self, encoded: Encoded) -> Encoded | Failed:
        if encoded.tokens <= self.max_tokens:
            return encoded
        message = f"The trace has {encoded.tokens} tokens; the model reads at most {self.max_tokens}."
        return Failed(error=Failure(code="too_long", message=message))

    @torch.no_grad()
    def score_encoded(
        self, entries: Sequence[Encoded | Failed], aggregate: Aggregate
    ) -> list[tuple[Scored | Failed, Usage]]:
        """Each entry's result and cost. A shared segment is charged to the first trace that needs it."""
        with self._lock:
            outcomes = self._score(entries, aggregate)
            for number, (entry, (result, _)) in enumerate(zip(entries, outcomes, strict=True)):
                # An overflow in one trace can spread to others in its batch.
                if len(entries) > 1 and isinstance(entry, Encoded) and isinstance(result, Failed):
                    (outcomes[number],) = self._score([entry], aggregate)
        return outcomes

    def _score(
        self, entries: Sequence[Encoded | Failed], aggregate: Aggregate
    ) -> list[tuple[Scored | Failed, Usage]]:
        outcomes: dict[int, tuple[Scored | Failed, Usage]] = {
            number: (entry, Usage()) for number, entry in enumerate(entries) if isinstance(entry, Failed)
        }
        good = [(number, entry) for number, entry in enumerate(entries) if isinstance(entry, Encoded)]
        # A trace that needs the padded path must not take the others there.
        for shared in (True, False):
            part = [pair for pair in good if self.model.backbone.takes_tree(pair[1].tokens) == shared]
            batches = self._cached if shared and self.config.cache_mb else self._afresh
            for group, output, costs in batches([entry.segments for _, entry in part], aggregate):
                scores = iter(output.scores.tolist())
                for i, total, cost in zip(group, output.rewards.tolist(), costs, strict=True):
                    number, entry = part[i]
                    result = self._result([next(scores) for _ in entry.segments[1:]], total, entry, aggregate)
                    outcomes[number] = result, Usage(tokens=entry.tokens, computed_tokens=cost)
        return [outcomes[number] for number in range(len(entries))]

    def _cached(self, traces: list[Segments], aggregate: Aggregate) -> Iterator[_Batch]:
        for readings in self.cache.read(traces, self.config.micro_batch_tokens, self.model.backbone):
            steps = [entry for reading in readings for entry in reading.entries[1:]]
            hidden = torch.stack([entry.state for entry in steps])
            lengths = [[len(segment) for segment in traces[reading.number][1:]] for reading in readings]
            states = States(hidden, torch.arange(len(steps), device=hidden.device), lengths)
            logprobs = None
            if self.spec.head.kind == "likelihood":
                logprobs = torch.tensor([entry.logprob for entry in steps], device=hidden.device)
            output = self.model.head(states, logprobs, aggregate, self.spec.temperature)
            yield [reading.number for reading in readings], output, [reading.computed for reading in readings]

    def _afresh(self, traces: list[Segments], aggregate: Aggregate) -> Iterator[_Batch]:
        backbone = self.model.backbone
        for group in backbone.batches(traces, self.config.micro_batch_tokens):
            plan = TreePlan([traces[number] for number in group], backbone.model.device)
            yield group, self.model(plan, aggregate, self.spec.temperature)[0], backbone.costs(plan)

    def _result(
        self, scores: list[float], total: float, entry: Encoded, aggregate: Aggregate
    ) -> Scored | Failed:
        if not all(map(math.isfinite, scores)):
            return Failed(error=Failure(code="not_finite", message="The model's output is not a number."))
        end = scores.pop() if entry.ends else None
        result = Scored(
            scores=scores,
            reward=total if end is None else reward(scores, end, aggregate),
            first_error=first_below(scores, self.spec.threshold),
            spans=entry.spans,
            end=end,
        )
        return result.without_answer() if entry.unanswered else result


@cache
def _warn_of_no_end(model_version: str) -> None:
    log.warning(
        "The PRM %s does not judge where a response ends, so it may pay for stopping early. "
        "To teach it, continue it with `prm train`.",
        model_version,
    )
