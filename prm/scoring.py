"""What a scorer takes and returns, in process and over HTTP alike."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from prm.errors import InputError, PRMError, describe
from prm.records import Segment, Trace, as_run, text_of, tools_in_prompt
from prm.text.messages import Message, Note, Prompt, Tools, is_none, prompt_text

Aggregate = Literal["min", "product", "last", "mean", "forgiving"]
# Those that need only the scores.
AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "product": math.prod,
    "last": lambda scores: scores[-1],
    "mean": fmean,
}
UNREADABLE = "unreadable"
MAX_ITEMS = 4096
MAX_STEPS = 8192
# Of a file, so many items are scored in one call.
CHUNK = 256

T = TypeVar("T")


class Reasoning(BaseModel):
    """Steps, or a free-text response that the scorer splits. A step is text or an assistant's message.

    Any other message among the steps is context.
    """

    model_config = ConfigDict(extra="forbid")

    steps: Annotated[list[Segment], Field(max_length=MAX_STEPS, fail_fast=True)] | None = None
    response: str | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.steps is None) == (self.response is None):
            raise ValueError("give either `steps` or `response`")
        return self

    @property
    def texts(self) -> list[str]:
        return list(map(text_of, self.steps or [self.response or ""]))


class Conversation(BaseModel):
    """An agent's run, in OpenAI's form. Each message of the assistant is one step."""

    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field(max_length=MAX_STEPS, fail_fast=True)
    tools: Tools | None = None
    finished: bool = Field(default=False, description="the run ends here, and is judged for that too")


class Item(Reasoning):
    """A trace to score. It may have `tools`, and can also be given as a `Conversation`."""

    prompt: Prompt
    finished: bool = Field(
        default=False,
        exclude_if=lambda finished: not finished,
        description="the response ends here, and is judged for that too; otherwise more steps may follow",
    )

    @model_validator(mode="before")
    @classmethod
    def _from_conversation(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and "messages" in given:
            if twice := given.keys() & {"prompt", "steps", "response"}:
                raise ValueError(f"`messages` is the whole run, so give no `{min(twice)}` beside it")
            run = Conversation.model_validate(given)
            prompt, steps = as_run(run.messages)
            given = {"prompt": prompt or "", "steps": steps, "tools": run.tools, "finished": run.finished}
        return tools_in_prompt(given)

    @classmethod
    def of(cls, trace: Trace, finished: bool = False) -> Self:
        if (count := len(trace.segments)) > MAX_STEPS:
            start = prompt_text(trace.prompt)[:60]
            raise InputError(f"A trace of {start!r} has {count} steps; the limit is {MAX_STEPS}.")
        if trace.segments:
            return cls(prompt=trace.prompt, steps=trace.segments, finished=finished)
        return cls(prompt=trace.prompt, response=trace.text, finished=finished)

    @property
    def characters(self) -> int:
        return len(prompt_text(self.prompt)) + sum(map(len, self.texts)) + len(self.steps or ())


_Given = Annotated[Item, BeforeValidator(lambda given: given, json_schema_input_type=Item | Conversation)]


class ScoreRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    items: list[_Given] = Field(max_length=MAX_ITEMS, fail_fast=True)
    aggregate: Aggregate = "min"
    model_version: str | None = None


class Scored(BaseModel):
    scores: list[float]
    reward: float
    first_error: int | None
    spans: list[tuple[int, int]] | None = Field(default=None, exclude_if=lambda spans: spans is None)
    end: float | None = Field(
        default=None,
        exclude_if=lambda end: end is None,
        description="of a finished item: the chance that it is complete and right; a factor of its reward",
    )
    recovered: bool | None = Field(
        default=None,
        exclude_if=lambda recovered: recovered is None,
        description="under the aggregate `forgiving`: it has an error, and every error was mended",
    )
    critique: Note = Field(default=None, description="a critic's reasoning")
    votes: int | None = Field(
        default=None,
        exclude_if=is_none,
        description="a critic's replies that could be read, for each verdict",
    )

    @property
    def step_rewards(self) -> list[float]:
        """For RL: the scores, with the last step answering for the end too."""
        return self.scores if self.end is None else [*self.scores[:-1], min(self.scores[-1], self.end)]

    def without_answer(self) -> Self:
        """For a response that says nothing after its reasoning. Steps hold no tags, so no PRM sees that."""
        return self.model_copy(update={"end": 0.0, "reward": 0.0})


class Failure(BaseModel):
    # Not a Literal, or an installed client would refuse a later service's new code.
    code: str = Field(description="no_steps, needs_steps, too_long, invalid_text, not_finite or unreadable")
    message: str


class Failed(BaseModel):
    """An item that could not be scored. It has no `reward`, so it cannot pass for a low one."""

    error: Failure

    @classmethod
    def of(cls, code: str, message: str) -> Self:
        return cls(error=Failure(code=code, message=message))


def unread(result: Scored | Failed) -> str | None:
    """The message, if a critic gave no verdict. That failure is ours, and never counts against a policy."""
    return result.error.message if isinstance(result, Failed) and result.error.code == UNREADABLE else None


class Usage(BaseModel):
    tokens: int = 0
    computed_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            tokens=self.tokens + other.tokens, computed_tokens=self.computed_tokens + other.computed_tokens
        )


class Scores(BaseModel):
    """One result for each item, in order, all from one model. Indexes and iterates like `results`."""

    model_version: str
    results: list[Scored | Failed]
    usage: Usage

    @classmethod
    def collect(cls, version: str, outcomes: Sequence[tuple[Scored | Failed, Usage]]) -> Self:
        usage = sum((usage for _, usage in outcomes), Usage())
        return cls(model_version=version, results=[result for result, _ in outcomes], usage=usage)

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, index: int) -> Scored | Failed:
        return self.results[index]

    def __iter__(self) -> Iterator[Scored | Failed]:  # type: ignore[override]
        return iter(self.results)

    def require(self) -> list[Scored]:
        """Every result, or an error if any item failed."""
        for number, result in enumerate(self.results):
            if isinstance(result, Failed):
                raise PRMError(f"Item {number} could not be scored: {result.error.message}")
        return [result for result in self.results if isinstance(result, Scored)]


class Served(BaseModel):
    model_version: str


class ModelInfo(Served):
    name: str
    head: str
    split: str = Field(description="how a `response` is cut into steps")
    threshold: float
    temperature: float
    max_tokens: int
    precision: str
    judges_end: bool = Field(default=False, description="whether it gives a finished item an `end` score")


Items = Iterable[Item | Trace | Mapping[str, Any]]


def as_items(items: Items, aggregate: Aggregate) -> list[Item]:
    """Check the arguments of a `score` call."""
    try:
        ScoreRequest(items=[], aggregate=aggregate)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    checked = []
    for number, item in enumerate(items):
        try:
            checked.append(Item.of(item) if isinstance(item, Trace) else Item.model_validate(item))
        except ValidationError as error:
            raise InputError(f"Item {number}: {describe(error)}") from None
    return checked


def chunked(values: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, size)):
        yield chunk


def smaller_sizes(n: int) -> list[int]:
    """The powers of two below `n`, at which a curve of best of N is drawn."""
    return [2**power for power in range((n - 1).bit_length())]


def reward(scores: Sequence[float], end: float | None, aggregate: str) -> float:
    """A product, since under a cap a PRM that doubts every ending would give every response the same."""
    return AGGREGATES[aggregate](scores) * (1.0 if end is None else end)


def first_below(scores: Iterable[float], threshold: float) -> int | None:
    return next((step for step, score in enumerate(scores) if score < threshold), None)
