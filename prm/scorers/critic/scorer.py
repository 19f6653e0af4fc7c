"""A critic as a `StepScorer`."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from prm.answers.finding import final_answer, marks_answer
from prm.errors import InputError, VersionGone
from prm.model.config import ImportConfig
from prm.policies.base import CHARACTERS_A_TOKEN, SamplingConfig
from prm.policies.named import policy_name
from prm.policies.reply_cache import cache_key
from prm.records import is_run
from prm.scorers.base import Encoded, ScorerConfig, StepScorer
from prm.scorers.critic import polling
from prm.scorers.critic.chat_model import ChatModel, LocalModel, RemoteModel, local_name, tuned_here
from prm.scorers.critic.config import CriticConfig
from prm.scorers.critic.layouts import LAYOUTS, THRESHOLD, Case, Review, layout_named
from prm.scorers.forgiving import Outcome, forgive
from prm.scoring import Aggregate, Failed, Item, Items, ModelInfo, Scored, Scores, Usage, as_items, reward
from prm.settings import CRITIC_PREFIX, as_name, chat_model, is_url
from prm.text.marks import after_thinking
from prm.text.messages import prompt_text
from prm.text.steps import split_name, step_spans

HEAD = "critic"
# The `end` of a response whose answer is only a closing sentence, and of one that has none. The second is
# not 0, so that responses to a task without final answers can still be ranked.
ONLY_A_SENTENCE, NO_ANSWER = 0.5, 0.01


class Critic(StepScorer):
    """A chat model as a scorer. `model` is a chat API's `URL#name`, a folder or a Hub name.

    The settings are those of `CriticConfig` and `ScorerConfig`. Threads may share it.
    """

    def __init__(
        self, model: str | os.PathLike[str], config: ScorerConfig | None = None, **settings: Any
    ) -> None:
        name = chat_model(model) if isinstance(model, str) else as_name(model)
        if not name:
            raise InputError("`critic:` needs a model after it, as in critic:URL#NAME or critic:FOLDER.")
        self._name, self.config = name, _configured(config or ScorerConfig(), settings)
        self._beat: Callable[[], None] | None = None
        self._split = self.config.split or "auto"
        critic = self.config.critic
        self.layout = critic.layout or _layout_of(name, critic)
        layout = LAYOUTS[self.layout]
        sampling = SamplingConfig(
            temperature=critic.temperature or layout.temperature,
            max_new_tokens=critic.max_new_tokens or layout.max_new_tokens,
            **{key: getattr(critic, key) for key in ("batch_size", "chat_template_kwargs", "server")},
            **{key: getattr(self.config, key) for key in ("device", "precision", "cache_mb")},
        )
        self._temperature = sampling.temperature
        self._model: ChatModel = (
            RemoteModel(str(name), sampling) if is_url(name) else LocalModel(name, sampling)
        )
        self.model_version = cache_key(self._model.identity, self.layout, critic.fingerprint())[:16]

    def score(
        self, items: Items, aggregate: Aggregate = "min", *, model_version: str | None = None
    ) -> Scores:
        if model_version not in (None, self.model_version):
            raise VersionGone(f"This critic is the model {self.model_version}, and not {model_version}.")
        encoded = [self.encode(item) for item in as_items(items, aggregate)]
        return Scores.collect(self.model_version, self.score_encoded(encoded, aggregate))

    def info(self) -> ModelInfo:
        return ModelInfo(
            model_version=self.model_version,
            name=CRITIC_PREFIX + self._model.name,
            head=HEAD,
            split=split_name(self._split),
            threshold=THRESHOLD,
            temperature=self._temperature,
            max_tokens=self._model.max_tokens,
            precision=self._model.precision,
            judges_end=True,
        )

    def score_encoded(self, entries: Sequence[Encoded | Failed], aggregate: Aggregate) -> list[Outcome]:
        items = [one if isinstance(one, Failed) else one.content for one in entries]
        with self._beating():
            if aggregate != "forgiving":
                return self._score(items, aggregate)
            outcomes = self._score(items, "min")
            mendable = [
                item.model_copy(update={"steps": self.case(item).segments, "response": None})
                if isinstance(item, Item) and isinstance(result, Scored) and result.end != 0
                else None
                for item, (result, _) in zip(items, outcomes, strict=True)
            ]
            return forgive(mendable, outcomes, partial(self._score, aggregate="min"))

    def case(self, item: Item) -> Case:
        text = item.response or ""
        steps = item.steps or [text[start:stop] for start, stop in step_spans(text, self._split)]
        return Case(item.prompt, steps, item.finished)

    def sample(self, cases: Sequence[Case], seed: int) -> list[tuple[Review | Failed, int]]:
        """One sampled review of each, and the tokens that it took."""
        return self._review(cases, partial(polling.sample, self._model, seed))

    def for_threads(self, beats: Sequence[Callable[[], None]]) -> list[StepScorer]:
        twins = [copy.copy(self) for _ in beats]
        for twin, beat in zip(twins, beats, strict=True):
            twin._beat = beat
        return list(twins)

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as a rank of self-play, opens the model for itself."""
        return type(self), (self._name, self.config)

    def _review(self, cases: Sequence[Case], poll: polling.Poll) -> list[tuple[Review | Failed, int]]:
        return polling.review_all(list(map(LAYOUTS[self.layout].review, cases)), poll)

    def _score(self, items: Sequence[Item | Failed], aggregate: Aggregate) -> list[Outcome]:
        cases = [item if isinstance(item, Failed) else self._checked(item) for item in items]
        poll = partial(polling.vote, self._model, self.config.critic.votes)
        reviews = iter(self._review([case for case in cases if isinstance(case, Case)], poll))
        outcomes = list[Outcome]()
        for item, case in zip(items, cases, strict=True):
            if isinstance(case, Failed):
                outcomes.append((case, Usage()))
                continue
            assert isinstance(item, Item)
            review, generated = next(reviews)
            tokens = item.characters // CHARACTERS_A_TOKEN + generated
            result = review if isinstance(review, Failed) else self._result(item, case, review, aggregate)
            outcomes.append((result, Usage(tokens=tokens, computed_tokens=tokens)))
        return outcomes

    def _checked(self, item: Item) -> Case | Failed:
        try:
            "".join([prompt_text(item.prompt), *item.texts]).encode()
        except UnicodeEncodeError:
            return Failed.of(
                "invalid_text", "The text is not valid Unicode: it holds half of a surrogate pair."
            )
        return case if (case := self.case(item)).steps else Failed.of("no_steps", "The trace has no steps.")

    def _result(self, item: Item, case: Case, review: Review, aggregate: Aggregate) -> Scored:
        end = None
        if item.finished:  # an agent need not state an answer, and the critic was told that it ends here
            end = 1.0 if is_run(case.segments) else _end(item.response or "\n".join(case.steps))
        spans = None if item.response is None else step_spans(item.response, self._split)
        return Scored(**review._asdict(), reward=reward(review.scores, end, aggregate), spans=spans, end=end)

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """A long reply gives no sign of life, and must not pass for a stall."""
        done = threading.Event()

        def keep_beating(beat: Callable[[], None]) -> None:
            while not done.wait(0.5):
                beat()

        if self._beat:
            threading.Thread(target=keep_beating, args=[self._beat], daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _configured(config: ScorerConfig, settings: dict[str, Any]) -> ScorerConfig:
    own = {key: value for key, value in settings.items() if key in CriticConfig.model_fields}
    others = {key: value for key, value in settings.items() if key not in own}
    config = ScorerConfig.checked({key: getattr(config, key) for key in ScorerConfig.model_fields} | others)
    for name in ImportConfig.model_fields:
        if getattr(config, name):
            raise InputError(
                f"A critic takes no `{name}`. Leave it out. To choose how a critic is asked, set "
                "scorer.critic.layout."
            )
    if config.precision == "int8":
        raise InputError("A critic cannot run in int8. Choose another precision.")
    return config.but(critic=CriticConfig.checked(config.critic.given() | own))


def _layout_of(name: str | os.PathLike[str], config: CriticConfig) -> str:
    if is_url(name):
        return layout_named(policy_name(str(name), SamplingConfig(server=config.server)))
    return "processbench" if tuned_here(as_name(name)) else layout_named(local_name(as_name(name)))


def _end(response: str) -> float:
    """Critics pass half a solution whose steps are right, some even when told that it is finished."""
    if not (said := after_thinking(response).strip()):
        return 0.0
    if marks_answer(response):
        return 1.0
    in_words = sum(word.isalpha() for word in said.rpartition("\n")[2].split()) > 1
    return ONLY_A_SENTENCE if in_words and final_answer(response) else NO_ANSWER
