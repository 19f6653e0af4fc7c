"""The scorer seam. Evaluation, search, self-play and the service know a PRM only through it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from prm.errors import InputError, PRMError
from prm.model.config import ImportConfig, Precision
from prm.runtime.progress import progress
from prm.scorers.critic.config import CriticConfig
from prm.scorers.ranking import Candidates, Ranking, rank_request
from prm.scorers.tagged import Tagged
from prm.scoring import Aggregate, Failed, Item, Items, ModelInfo, Scored, Scores, Usage, chunked, unread
from prm.settings import MAY_CHANGE
from prm.text.steps import SplitRule

log = logging.getLogger(__name__)

# With so many unreadable results, and fewer others, a job need not go on to its end.
ENOUGH_UNREAD = 100


class ScorerConfig(ImportConfig):
    device: Annotated[str | None, MAY_CHANGE] = None
    """The device of the PRM, as torch names it, such as `cpu` or `cuda:1`. By default it is a GPU if there is
    one, and a model that does not fit one GPU takes several."""
    precision: Precision = "auto"
    """The precision to score in. `auto` is bf16 on a GPU that has it, and for a model stored in bf16 on a CPU
    with AVX-512 bf16 or AMX. Otherwise it is fp32. `int8` is for CPUs, and not for critics."""
    micro_batch_tokens: Annotated[int, MAY_CHANGE] = Field(4096, ge=1)
    """The most new tokens in one forward pass. A longer trace goes alone, and traces that share a long prompt
    may fill twice that prompt's length."""
    cache_mb: Annotated[int | None, MAY_CHANGE] = Field(None, ge=0)
    """The memory, in MiB, that keeps scored text between calls, on the model's device and for each replica.
    By default it is 1,024 on a CPU, and a fifth of a GPU's free memory. 0 keeps nothing."""
    split: SplitRule | None = None
    """How a free-text response is cut into steps. It takes the same rules as `sampling.split`. By default it
    is the rule that the PRM was trained with."""
    critic: CriticConfig = CriticConfig()
    """How a critic is asked. A critic is a chat model that stands in for a PRM, named as `critic:MODEL`."""


@dataclass(frozen=True)
class Encoded:
    """An item that is ready to score. Only its scorer looks into `content`."""

    content: Any
    tokens: int

    def cost(self, counted: set[int]) -> int:
        """The tokens that it adds to a request. In `counted` it notes that request's earlier items."""
        return self.tokens


class StepScorer(ABC):
    """It must `score`, and give its `info`. The other methods let the service batch it, and have defaults."""

    folder: Path | None = None  # of its weights, if they are here

    @abstractmethod
    def score(
        self, items: Items, aggregate: Aggregate = "min", *, model_version: str | None = None
    ) -> Scores:
        """A result for each item, all from one model. If that is not `model_version`, it raises."""

    @abstractmethod
    def info(self) -> ModelInfo: ...

    def rank(
        self,
        prompt: Any,
        candidates: Candidates,
        aggregate: Aggregate = "min",
        *,
        model_version: str | None = None,
    ) -> Ranking:
        """Choose among solutions of one problem: by the best reward, and by a vote weighted with rewards."""
        items = (request := rank_request(prompt, candidates, aggregate)).items()
        return Ranking.of(request.voters(items), self.score(items, aggregate, model_version=model_version))

    def encode(self, item: Item | Tagged) -> Encoded | Failed:
        found = item.item() if isinstance(item, Tagged) else item
        return found if isinstance(found, Failed) else Encoded(found, found.characters // 4 + 1)

    def score_encoded(
        self, entries: Sequence[Encoded | Failed], aggregate: Aggregate
    ) -> list[tuple[Scored | Failed, Usage]]:
        """Each entry's result and cost."""
        results = iter(self.score([one.content for one in entries if isinstance(one, Encoded)], aggregate))
        return [(one if isinstance(one, Failed) else next(results), Usage()) for one in entries]

    def for_threads(self, beats: Sequence[Callable[[], None]]) -> "list[StepScorer]":
        """A scorer for each of some threads. As it works, it may call its `beat` as a sign of life."""
        return [self] * len(beats)

    def cache_use(self) -> tuple[int, int]:
        """The bytes that it holds, and the tokens that it has ever found there."""
        return 0, 0

    def forget(self) -> None:  # noqa: B027
        """Empty the cache."""


@dataclass
class Unread:
    """Counts a job's traces on which a critic gave no verdict. If most are such, the job has no result."""

    count: int = 0
    scored: int = 0
    cause: str = ""

    def add(self, results: Iterable[Scored | Failed]) -> None:
        for result in results:
            self.scored += isinstance(result, Scored)
            if message := unread(result):
                self.count, self.cause = self.count + 1, self.cause or message
        if self.count >= ENOUGH_UNREAD:
            self._require_few()

    def finish(self) -> None:
        self._require_few()
        if self.count:
            log.warning("%s. %s", self._told, self.cause)

    def _require_few(self) -> None:
        if self.count > self.scored:
            raise PRMError(f"{self._told}, which leaves too few for a result. {self.cause}")

    @property
    def _told(self) -> str:
        return f"The critic gave no verdict on {self.count} of {self.count + self.scored} traces"


def mostly_read(results: Iterable[Scored | Failed]) -> Iterator[Scored | Failed]:
    """The results of a whole job, counted as they pass."""
    count = Unread()
    for result in results:
        count.add([result])
        yield result
    count.finish()


def score_with(scorer: StepScorer, items: Items, version: str | None, aggregate: Aggregate = "min") -> Scores:
    """For a job of many calls, whose scores must all be numbers, and of one model."""
    scores = scorer.score(items, aggregate)
    if version not in (None, scores.model_version):
        raise PRMError(
            "The service changed its model part of the way through, so the rest is not scored. Run the "
            "command again."
        )
    for error in (one.error for one in scores if isinstance(one, Failed)):
        if error.code == "needs_steps":
            raise InputError(error.message)
        if error.code == "not_finite":  # the PRM's own failure, which must not end up in a figure
            raise PRMError(
                "The PRM's output is not a number. Try precision fp32. If that fails too, its weights are "
                "broken."
            )
    return scores


def scored(
    scorer: StepScorer, items: Iterable[Item], aggregate: Aggregate = "min"
) -> Iterator[Scored | Failed]:
    """Each item's result, in chunks and with a progress bar."""
    version = None
    with progress("Score", len(items) if isinstance(items, Sized) else None) as bar:
        for chunk in chunked(items):
            scores = score_with(scorer, chunk, version, aggregate)
            version = scores.model_version
            yield from scores
            bar.advance(len(scores))
        bar.stop_early()
