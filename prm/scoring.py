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


class Reasoning(BaseModel, use_attribute_docstrings=True):
    """Steps, or a free-text response that the scorer splits. A step is text or an assistant's message.

    Any other message among the steps is context.
    """

    model_config = ConfigDict(extra="forbid")

    steps: Annotated[list[Segment], Field(max_length=MAX_STEPS, fail_fast=True)] | None = None
    """The steps. Each is text or an assistant's message. Any other message among them is context, and gets no
    score. Give either `steps` or `response`."""
    response: str | None = None
    """Free text, which the scorer cuts into steps by its model's rule."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.steps is None) == (self.response is None):
            raise ValueError("give either `steps` or `response`")
        return self

    @property
    def texts(self) -> list[str]:
        return list(map(text_of, self.steps or [self.response or ""]))


class Conversation(BaseModel, use_attribute_docstrings=True):
    """An agent's run, in OpenAI's form. Each message of the assistant is one step."""

    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field(max_length=MAX_STEPS, fail_fast=True)
    """The whole run. The assistant's messages are scored, and the others are only read."""
    tools: Tools | None = None
    """The tools that the agent was offered, in OpenAI's form."""
    finished: bool = False
    """Whether the run ends here. If so, its end is judged too."""


class Item(Reasoning):
    """A trace to score: a prompt and the reasoning after it. It may also have `tools`, in OpenAI's form."""

    prompt: Prompt
    """The question, as text or as chat messages."""
    finished: bool = Field(default=False, exclude_if=lambda finished: not finished)
    """Whether the response ends here. If so, its end is judged too. Otherwise it is a prefix that more steps
    may follow."""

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


class ScoreRequest(BaseModel, use_attribute_docstrings=True):
    model_config = ConfigDict(extra="forbid")

    items: list[_Given] = Field(max_length=MAX_ITEMS, fail_fast=True)
    """The traces, or agents' runs, to score."""
    aggregate: Aggregate = "min"
    """How a trace's step scores become its `reward`. `forgiving` is like `min`, but forgives an error that
    the trace later mends."""
    model_version: str | None = None
    """Score only with this version of the model. If another is in service, the answer is 409."""


class Scored(BaseModel, use_attribute_docstrings=True):
    """The scores of one item."""

    scores: list[float]
    """Each step's score, from 0 to 1. A higher score means that the step is more likely right."""
    reward: float
    """The aggregate of the scores, times `end` if there is one."""
    first_error: int | None
    """The first step that scores under the model's threshold, counted from 0, or null if none does. A critic
    gives its likeliest verdict."""
    spans: list[tuple[int, int]] | None = Field(default=None, exclude_if=lambda spans: spans is None)
    """Only for a `response`: the range of characters that each step covers."""
    end: float | None = Field(default=None, exclude_if=lambda end: end is None)
    """Only for a finished item: the chance that it is complete and right. It is absent if the model does not
    judge that."""
    recovered: bool | None = Field(default=None, exclude_if=lambda recovered: recovered is None)
    """Only with the aggregate `forgiving`: whether the trace has an error and mends all its errors."""
    critique: Note = None
    """Only from a critic: its reasoning."""
    votes: int | None = Field(default=None, exclude_if=is_none)
    """Only from a critic: how many readable replies each verdict rests on."""

    @property
    def step_rewards(self) -> list[float]:
        """For RL: the scores, with the last step answering for the end too."""
        return self.scores if self.end is None else [*self.scores[:-1], min(self.scores[-1], self.end)]

    def without_answer(self) -> Self:
        """For a response that says nothing after its reasoning. Steps hold no tags, so no PRM sees that."""
        return self.model_copy(update={"end": 0.0, "reward": 0.0})


class Failure(BaseModel, use_attribute_docstrings=True):
    # Not a Literal, or an installed client would refuse a later service's new code.
    code: str
    """The cause: `no_steps`, `needs_steps`, `too_long`, `invalid_text`, `not_finite` or `unreadable`."""
    message: str
    """The cause in words."""


class Failed(BaseModel, use_attribute_docstrings=True):
    """An item that could not be scored. It has no `reward`, so it cannot pass for a low one."""

    error: Failure
    """Why the item could not be scored."""

    @classmethod
    def of(cls, code: str, message: str) -> Self:
        return cls(error=Failure(code=code, message=message))


def unread(result: Scored | Failed) -> str | None:
    """The message, if a critic gave no verdict. That failure is ours, and never counts against a policy."""
    return result.error.message if isinstance(result, Failed) and result.error.code == UNREADABLE else None


class Usage(BaseModel, use_attribute_docstrings=True):
    tokens: int = 0
    """The tokens in the request's items."""
    computed_tokens: int = 0
    """The tokens that are left once the request's items share their common prefixes. The cache is not
    counted."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            tokens=self.tokens + other.tokens, computed_tokens=self.computed_tokens + other.computed_tokens
        )


class Scores(BaseModel, use_attribute_docstrings=True):
    """One result for each item, all from one model. In Python, it indexes and iterates like `results`."""

    model_version: str
    """A hash of the checkpoint that scored every item."""
    results: list[Scored | Failed]
    """A result for each item, in the request's order."""
    usage: Usage
    """How many tokens were scored."""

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


class Served(BaseModel, use_attribute_docstrings=True):
    model_version: str
    """A hash of the checkpoint that is in service."""


class ModelInfo(Served):
    name: str
    """The model's name."""
    head: str
    """The kind of head that gives its scores."""
    split: str
    """The rule by which a `response` is cut into steps."""
    threshold: float
    """A step that scores under this is an error."""
    temperature: float
    """The temperature that calibrates its scores."""
    max_tokens: int
    """The most tokens in a trace."""
    precision: str
    """The precision that it runs in."""
    judges_end: bool = False
    """Whether it gives a finished item an `end` score."""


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
