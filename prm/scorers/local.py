"""Scoring in this process."""

import copy
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, Self

import torch

from prm.errors import InputError, VersionGone
from prm.model.cache import Page, PagedCache, Reading, last_states, logprob_sums, pages_of, probe_sums
from prm.model.checkpoint import Checkpoint
from prm.model.detection import find_prm, model_version
from prm.model.encoder import Encoder
from prm.model.loading import context_length, embedding_rows, find_device, require_whole
from prm.model.precision import PRECISIONS, place, weight_dtype
from prm.model.states import States
from prm.records import is_step
from prm.scorers.base import Encoded, ScorerConfig, StepScorer
from prm.scorers.forgiving import forgive
from prm.scorers.tagged import TAGS, Tagged
from prm.scoring import (
    Aggregate,
    Failed,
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
from prm.settings import as_name, is_local
from prm.text import forms
from prm.text.marks import after_thinking
from prm.text.messages import prompt_text
from prm.text.steps import CUSTOM, split_name, step_spans
from prm_kernels import Segments, StepScores, TreePlan
from prm_kernels.ops.scores import Aggregate as OfScores
from prm_kernels.tree import step_places

log = logging.getLogger(__name__)

MOST_CHARACTERS_A_TOKEN = 32  # ordinary text has about four


@dataclass(frozen=True)
class Tokenised(Encoded):
    content: Segments
    in_tree: bool  # so it shares its prefixes
    spans: list[tuple[int, int]] | None = None
    ends: bool = False  # the last segment is the response's end, and no step
    unanswered: bool = False  # it is finished, and says nothing after its reasoning
    item: Item | None = None  # as steps, if it could recover from an error

    def cost(self, counted: set[int]) -> int:
        cost = prefix = 0
        for page in pages_of(self.content):
            prefix = hash((prefix, *page))
            cost += 0 if self.in_tree and prefix in counted else len(page)
            counted.add(prefix)
        return cost


# Some traces' numbers, their scores, and the tokens computed for each.
_Batch = tuple[list[int], StepScores, list[int]]


class Scorer(StepScorer):
    """A PRM in this process. Threads may share it, and then take turns."""

    def __init__(self, checkpoint: Checkpoint, version: str, config: ScorerConfig, name: str = "") -> None:
        self.model = checkpoint.model
        self.spec = checkpoint.spec
        self.model_version, self._name = version, name
        self.config, self.split = config, config.split or self.spec.split
        rows = embedding_rows(checkpoint.model.backbone.model)
        self.encoder = Encoder(checkpoint.tokenizer, checkpoint.spec.template, rows)
        self.max_tokens = context_length(checkpoint.model.backbone.model)
        # The model's own, and any reference's. They share the memory.
        backbones = [self.model.backbone]
        backbones += [self.model.backbones[-1]] * bool(self.spec.head.reference)
        self.caches = [
            PagedCache(one, config.cache_mb, self.model.head.needs_logprobs, self.model.probe, len(backbones))
            for one in backbones
        ]
        self.cache = self.caches[0]
        self._lock = threading.Lock()

    @classmethod
    def load(cls, model: str | os.PathLike[str], **settings: Any) -> Self:
        """Load one of our checkpoints or a public PRM, from a folder or the Hub.

        The settings are `ScorerConfig`'s: `device`, `precision`, `micro_batch_tokens`, `cache_mb`, `split`,
        `family`, `separator` and `reference`.
        """
        if isinstance(settings.get("device"), torch.device):
            settings["device"] = str(settings["device"])
        config, model = ScorerConfig.checked(settings), as_name(model)
        device = find_device(config.device)
        folder = find_prm(model, config)
        dtype = weight_dtype(config.precision, device, folder)
        checkpoint = Checkpoint.load(folder, dtype, config)
        require_whole(checkpoint.model, model)
        if dtype == torch.float32:  # half precision would round much of an adapter away
            checkpoint.merge_adapter()
        place(checkpoint.model.eval(), device, config.precision, config.device)
        name = Path(model).name if is_local(model) else str(model)
        scorer = cls(checkpoint, model_version(folder, config), config, name)
        scorer.folder = folder.absolute()
        return scorer

    def score(
        self, items: Items, aggregate: Aggregate = "min", *, model_version: str | None = None
    ) -> Scores:
        if model_version not in (None, self.model_version):
            raise VersionGone(f"This scorer holds the model {self.model_version}, and not {model_version}.")
        encoded = [self.encode(item) for item in as_items(items, aggregate)]
        return Scores.collect(self.model_version, self.score_encoded(encoded, aggregate))

    def info(self) -> ModelInfo:
        dtype = self.model.backbone.model.dtype
        return ModelInfo(
            model_version=self.model_version,
            name=self._name,
            head=self.spec.head.kind,
            max_tokens=min(self.max_tokens, 2**31),
            precision="int8" if self.config.precision == "int8" else PRECISIONS[dtype],
            judges_end=bool(self.encoder.end),
            split=split_name(self.split),
            **self.spec.model_dump(include={"threshold", "temperature"}),
        )

    def for_threads(self, beats: Sequence[Callable[[], None]]) -> list[StepScorer]:
        scorers = [self, *(self.twin() for _ in beats[1:])]
        for scorer, beat in zip(scorers, beats, strict=True):
            for backbone in scorer.model.backbones:
                backbone.on_layer = beat
            for layers in scorer.model.modules():
                for layer in layers if isinstance(layers, torch.nn.ModuleList) else []:
                    layer.register_forward_hook(lambda *_, beat=beat: beat())
        return list(scorers)

    def cache_use(self) -> tuple[int, int]:
        return sum(one.size for one in self.caches), self.cache.hits

    def twin(self) -> Self:
        """For another thread, which then need not wait for this one. They share the weights and the cache."""
        plain = (value for module in self.model.modules() for value in vars(module).values())
        shared = [
            *self.model.parameters(),
            *self.model.buffers(),
            *filter(torch.is_tensor, plain),
            *self.caches,
        ]
        return copy.deepcopy(self, {id(one): one for one in shared} | {id(self._lock): threading.Lock()})

    def forget(self) -> None:
        with self._lock:
            for one in self.caches:
                one.forget()

    def encode(self, item: Item | Tagged) -> Encoded | Failed:
        # Text that is surely too long is not worth tokenising.
        if (characters := item.characters) > MOST_CHARACTERS_A_TOKEN * self.max_tokens:
            return self._too_long(f"{characters} characters")
        try:
            return self._encode_tagged(item) if isinstance(item, Tagged) else self._encode(item)
        except UnicodeEncodeError:
            return Failed.of(
                "invalid_text", "The text is not valid Unicode: it holds half of a surrogate pair."
            )
        except InputError as error:
            return Failed.of(
                "needs_steps"
                if self.split == CUSTOM and getattr(item, "response", None) is not None
                else "invalid_text",
                str(error),
            )

    def _encode(self, item: Item) -> Encoded | Failed:
        spans = None if item.response is None else step_spans(item.response, self.split)
        steps = item.steps or self.encoder.steps_of(item.response or "", spans or [])
        if not any(map(is_step, steps)):
            return Failed.of("no_steps", "The trace has no steps, and no message of the assistant.")
        "".join([prompt_text(item.prompt), *item.texts]).encode()
        ends = item.finished and bool(self.encoder.end)
        if item.finished and not ends:
            _warn_of_no_end(self.model_version)
        unanswered = item.finished and item.response is not None and not self._said(item.response).strip()
        cut = None if unanswered else item.model_copy(update={"steps": steps, "response": None})
        segments = self.encoder.encode(item.prompt, steps, ends)
        # No score depends on what follows the last step.
        return self._tokenised(segments[: step_places(segments)[-1] + 1], spans, ends, unanswered, cut)

    def _encode_tagged(self, tagged: Tagged) -> Encoded | Failed:
        """A model whose own marker is the tag reads the input as it is. Any other gets its own template."""
        tokenizer, step_end, content = self.encoder.tokenizer, self.spec.template.step_end, tagged.content
        ids = [] if isinstance(content, str) else [part for part in content if isinstance(part, int)]
        (
            text := content if isinstance(content, str) else "".join(one.text for one in tagged.messages)
        ).encode()
        if not all(0 <= token < min(len(tokenizer), self.encoder.rows) for token in ids):
            raise InputError(
                "A token id is outside the vocabulary. Send text, or ids from the PRM's own tokeniser."
            )
        if step_end != (tagged.tag or TAGS[0]) or step_end not in tokenizer.get_added_vocab():
            item = replace(tagged, content=tokenizer.decode(ids) if ids else content).item()
            return item if isinstance(item, Failed) else self._encode(item)
        if chat := [message.model_dump() for message in tagged.messages]:
            text = tokenizer.apply_chat_template(chat, tokenize=False)
        ids, (_, prompt_end, (marker,)) = ids or tokenizer.encode(text, verbose=False), self.encoder.fixed_ids
        if not (stops := [stop for stop, token in enumerate(ids, 1) if token == marker]):
            return self._encode(Item(prompt="", steps=[]))
        if stops[0] == 1:
            raise InputError("The input begins with a step's tag. A tag must follow the step that it marks.")
        # Any cut gives the same scores; one at the last turn's start lets candidates share their problem.
        turns = [at for at in range(1, stops[0]) if ids[at] in prompt_end[:1]]
        return self._tokenised([tuple(ids[a:b]) for a, b in pairwise([0, turns[-1] if turns else 1, *stops])])

    def _tokenised(self, segments: Segments, *more: Any) -> Encoded | Failed:
        if (tokens := sum(map(len, segments))) > self.max_tokens:
            ends = list(accumulate(map(len, segments)))
            fitting = sum(ends[place] <= self.max_tokens for place in step_places(segments))
            return self._too_long(
                f"{tokens} tokens", f" The first {fitting} of its steps fit." * bool(fitting)
            )
        return Tokenised(segments, tokens, self.model.backbone.takes_tree(tokens), *more)

    def _too_long(self, size: str, more: str = "") -> Failed:
        return Failed.of(
            "too_long", f"The trace has {size}; the model reads at most {self.max_tokens} tokens.{more}"
        )

    def _said(self, response: str) -> str:
        return forms.parse(response).said if self.spec.split.startswith("tags") else after_thinking(response)

    @torch.no_grad()
    def score_encoded(
        self, entries: Sequence[Encoded | Failed], aggregate: Aggregate
    ) -> list[tuple[Scored | Failed, Usage]]:
        """Each entry's result and cost. A shared segment is charged to the first trace that needs it."""
        if aggregate == "forgiving":
            return forgive(
                [entry.item if isinstance(entry, Tokenised) else None for entry in entries],
                self.score_encoded(entries, "min"),
                lambda items: self.score_encoded(list(map(self.encode, items)), "min"),
            )
        with self._lock:
            outcomes = self._score(entries, aggregate)
            for number, (entry, (result, _)) in enumerate(zip(entries, outcomes, strict=True)):
                # An overflow in one trace can spread to others in its batch, and through the cache.
                if isinstance(entry, Encoded) and isinstance(result, Failed):
                    (outcomes[number],) = self._score([entry], aggregate)
        return outcomes

    def _score(
        self, entries: Sequence[Encoded | Failed], aggregate: OfScores
    ) -> list[tuple[Scored | Failed, Usage]]:
        outcomes: dict[int, tuple[Scored | Failed, Usage]] = {
            number: (entry, Usage()) for number, entry in enumerate(entries) if isinstance(entry, Failed)
        }
        good = [(number, entry) for number, entry in enumerate(entries) if isinstance(entry, Tokenised)]
        batches = [
            ([part[i] for i in group], output, costs)
            # A trace that needs the padded path must not take the others there.
            for way, shared in ((self._cached, True), (self._padded, False))
            if (part := [pair for pair in good if pair[1].in_tree == shared])
            for group, output, costs in way([entry.content for _, entry in part], aggregate)
        ]
        # The call's one wait for a GPU.
        parts = [part for _, output, _ in batches for part in (output.rewards, output.scores)]
        values = iter(torch.cat(parts).tolist() if parts else ())
        for members, _, costs in batches:
            for (number, entry), total, cost in zip(
                members, list(islice(values, len(members))), costs, strict=True
            ):
                scores = list(islice(values, len(step_places(entry.content))))
                if isinstance(result := self._result(scores, total, entry, aggregate), Failed):
                    for one in self.caches:
                        one.drop(entry.content)
                outcomes[number] = result, Usage(tokens=entry.tokens, computed_tokens=cost)
        return [outcomes[number] for number in range(len(entries))]

    def _cached(self, traces: list[Segments], aggregate: OfScores) -> Iterator[_Batch]:
        for readings in self.cache.read(traces, self.config.micro_batch_tokens, self.model.backbone):
            rows = [_steps(one, traces) for one in readings]
            steps = [pages for row in rows for pages in row]
            hidden = probe_sums(steps) if self.model.probe else last_states([pages[-1] for pages in steps])
            lengths = [[sum(map(len, pages)) for pages in row] for row in rows]
            states = States(hidden, torch.arange(len(steps), device=hidden.device), lengths)
            logprobs = logprob_sums(steps) if self.model.head.needs_logprobs else None
            if logprobs is not None and self.spec.head.reference:
                logprobs = logprobs - self._reference_logprobs([traces[one.number] for one in readings])
            output = self.model.head(states, logprobs, aggregate, self.spec.temperature)
            yield [reading.number for reading in readings], output, [reading.computed for reading in readings]

    def _reference_logprobs(self, traces: list[Segments]) -> torch.Tensor:
        with self.model.as_reference() as backbone:
            batches = self.caches[1].read(traces, self.config.micro_batch_tokens, backbone)
            readings = sorted((one for batch in batches for one in batch), key=lambda one: one.number)
        return logprob_sums([pages for one in readings for pages in _steps(one, traces)])

    def _padded(self, traces: list[Segments], aggregate: OfScores) -> Iterator[_Batch]:
        backbone = self.model.backbone
        for group in backbone.batches(traces, self.config.micro_batch_tokens):
            plan = TreePlan([traces[number] for number in group], backbone.model.device)
            yield group, self.model(plan, aggregate, self.spec.temperature)[0], backbone.costs(plan)

    def _result(
        self, scores: list[float], total: float, entry: Tokenised, aggregate: Aggregate
    ) -> Scored | Failed:
        if not all(map(math.isfinite, scores)):
            return Failed.of("not_finite", "The model's output is not a number.")
        end = scores.pop() if entry.ends else None
        result = Scored(
            scores=scores,
            reward=total if end is None else reward(scores, end, aggregate),
            first_error=first_below(scores, self.spec.threshold),
            spans=entry.spans,
            end=end,
        )
        return result.without_answer() if entry.unanswered else result


def _steps(reading: Reading, traces: list[Segments]) -> list[list[Page]]:
    return [reading.segments[place] for place in step_places(traces[reading.number])]


@cache
def _warn_of_no_end(model_version: str) -> None:
    log.warning(
        "The PRM %s does not judge where a response ends, so it may reward stopping early. To teach it, "
        "train it further with `prm train`.",
        model_version,
    )
