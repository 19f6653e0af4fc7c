"""Problems, traces and preferences: what every stage reads and writes."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import not_
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from prm.text.messages import (
    Message,
    Note,
    Prompt,
    are_tools,
    as_messages,
    is_none,
    prompt_text,
    tools_apart,
    with_tools,
)
from prm.text.steps import SplitName, SplitRule, split_steps

R = TypeVar("R", bound="Record")

LABELS_FORMAT_VERSION = 1
# Begins the `labelled_by` of what a teacher wrote; its name follows.
BY_TEACHER = "model-labelled: distilled from "
# Lists them in a policy's config.json, and so in that of every policy trained from it.
TEACHERS_KEY = "distilled_from"


def _not_blank(value: Any) -> Any:
    if not prompt_text(value).strip():
        raise ValueError("is blank")
    return value


Filled = AfterValidator(_not_blank)
Share = Annotated[float, Field(ge=0, le=1)]
# What a trace has of its problem, and what only a labelled one has.
_POSED = "prompt", "answer", "harmful", "columns", "own_task"
# A problem's fields that a response keeps as columns.
_NOTED = "category", "rank", "prefill"
_OF_LABELS = "format_version", "values", "rollouts", "split", "labelled_by"
# Only safety data has these, so they are not written where they are None.
Harmful = Annotated[bool | None, Field(exclude_if=is_none)]
AnswerStep = Annotated[int | None, Field(ge=0, exclude_if=is_none)]  # where it begins; by default the last


# Only the user's own task takes one that is not text, such as a list of tests.
Reference = Annotated[str, Filled] | list[Any] | dict[str, Any] | None
_JSON = TypeAdapter(Any, config=ConfigDict(ser_json_bytes="base64"))


# Text is a step, and so is an assistant's message, which is one turn of an agent. Steps are scored. Any other
# message is context, which is only read.
Segment = str | Message


def is_step(segment: Segment) -> bool:
    return isinstance(segment, str) or segment.role == "assistant"


def is_run(segments: Iterable[Segment]) -> bool:
    """Whether these are an agent's turns."""
    return any(not isinstance(one, str) and is_step(one) for one in segments)


def text_of(segment: Segment) -> str:
    return segment if isinstance(segment, str) else segment.text


def step_texts(segments: Iterable[Segment]) -> list[str]:
    return [text_of(one) for one in segments if is_step(one)]


def as_run(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """A conversation's prompt, which is all before the assistant first speaks, and its segments."""
    start = next((place for place, one in enumerate(messages) if is_step(one)), len(messages))
    return list(messages[:start]), list(messages[start:])


def tools_in_prompt(given: Any) -> Any:
    """For a model that takes `tools` beside its `prompt`."""
    if not (isinstance(given, Mapping) and "tools" in given):
        return given
    rest = {name: value for name, value in given.items() if name != "tools"}
    return rest | ({"prompt": with_tools(given["prompt"], given["tools"])} if "prompt" in given else {})


def json_line(value: Any) -> str:
    return _JSON.dump_json(value, fallback=str).decode()


def with_columns(
    row: dict[str, Any], columns: Mapping[str, Any], taken: Collection[str] = ()
) -> dict[str, Any]:
    """A row of output, and the input's columns. One whose name is taken gets `input_` before it."""
    row = dict(row)
    for name in sorted(columns, key=lambda name: name in row or name in taken):
        free = name
        while free in row or free in taken:
            free = f"input_{free}"
        row[free] = columns[name]
    return row


class Record(BaseModel):
    """One row. Its other `columns` travel with it: read one as `record["id"]`, or as `record.id`."""

    model_config = ConfigDict(serialize_by_alias=True)
    _names: ClassVar[tuple[str, ...]] = ()  # that a row may use, beside those of the fields

    columns: dict[str, Any] = Field({}, exclude_if=not_)
    own_task: bool = Field(False, exclude_if=not_, repr=False)  # the user's task judges it, answer or not

    _take_tools = model_validator(mode="before")(staticmethod(tools_in_prompt))

    @classmethod
    def from_line(cls, line: str) -> Self:
        row = json.loads(line)
        names = *cls.model_fields, *cls._names, *["tools"] * are_tools(row.get("tools"))
        own = {name: row.pop(name) for name in names if name in row}
        return cls.model_validate({k: v for k, v in own.items() if v is not None} | {"columns": row})

    def row(self, **dump: Any) -> dict[str, Any]:
        """As a file holds it."""
        return with_columns(self._own_row(**dump), self.columns, (*type(self).model_fields, *self._names))

    def line(self, **dump: Any) -> str:
        return json_line(self.row(**dump))

    def essence(self) -> str:
        """What our own tasks depend on. An optional field that a later release adds does not change it."""
        return json_line(self._own_row(exclude_none=True))

    def __getitem__(self, name: str) -> Any:
        for key in (name, f"input_{name}"):
            if key in self.columns:
                return self.columns[key]
        return (
            getattr(self, name) if name in ("steps", "text") and hasattr(self, name) else self.__dict__[name]
        )

    def get(self, name: str, default: Any = None) -> Any:
        with suppress(KeyError):
            return self[name]
        return default

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            columns = self.__dict__.get("columns", {})
            return columns[name] if name in columns else super().__getattr__(name)

    def _own_row(self, **dump: Any) -> dict[str, Any]:
        row = self.model_dump(mode="json", exclude={"columns", "own_task"}, **dump)
        if isinstance(row.get("prompt"), list) and (apart := tools_apart(self["prompt"]))[1]:
            row |= {"prompt": [one.model_dump(mode="json", **dump) for one in apart[0]], "tools": apart[1]}
        return row


class Problem(Record):
    """A prompt, and what its responses are judged against: an `answer`, or whether it is `harmful`."""

    prompt: Annotated[Prompt, Filled]
    answer: Reference = None
    solution: Note = None  # a worked solution, for warm starts
    harmful: Harmful = None
    category: Note = None
    prefill: Note = None  # what a response is made to begin with, which is never taught
    turns: Annotated[list[Message] | None, Field(exclude_if=is_none)] = None  # an agent's worked solution
    labelled_by: Note = None  # who wrote the solution
    rank: Annotated[int | None, Field(exclude_if=is_none)] = None  # of a puzzle, by how hard people found it

    @property
    def problem(self) -> Self:
        return self

    @property
    def worked(self) -> str:
        """The whole solution. It may be given with the prefill, or as what follows that."""
        return (self.prefill or "") + (self.solution or "").removeprefix(self.prefill or "")

    @property
    def verifiable(self) -> bool:
        """Only search and self-play take problems that are not."""
        return self.own_task or (self.answer, self.harmful) != (None, None)


class Preference(Record):
    prompt: Annotated[Prompt, Filled]
    chosen: Annotated[str, Filled]
    rejected: str


class Trace(Record):
    """A response to a problem, and what is known of it.

    It is a free-text `response`, or `segments`, or both. Once labelled, it has an entry in `labels` for each
    step, which is None if that step has no label; and its row is in TRL's stepwise form.
    """

    _names = "completions", "steps"

    format_version: int = LABELS_FORMAT_VERSION
    prompt: Prompt
    segments: list[Segment] = Field(
        [], validation_alias=AliasChoices("segments", *_names), serialization_alias="completions"
    )
    response: Note = None
    labels: list[bool | None] = []
    values: list[Share | None] | None = None
    rollouts: list[int] | None = None  # how many rollouts each value rests on
    answer: str | Reference = None
    harmful: Harmful = None
    answer_step: AnswerStep = None
    correct: bool | None = None  # whether the final answer is right
    credit: Annotated[Share | None, Field(exclude_if=is_none)] = None  # where the task gives partial credit
    split: SplitName = "auto"
    labelled_by: str | None = None

    @classmethod
    def of(cls, problem: "Problem | Trace", **known: Any) -> Self:
        """A new response to this problem, which keeps its columns."""
        noted = {name: value for name in _NOTED if (value := problem.get(name)) is not None}
        shared = {name: getattr(problem, name) for name in _POSED}
        return cls(**shared | {"columns": noted | problem.columns} | known)

    @field_validator("format_version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > LABELS_FORMAT_VERSION:
            raise ValueError(f"{version} is newer than this release reads; upgrade stepwise-prm")
        return version

    @model_validator(mode="after")
    def _one_entry_a_step(self) -> Self:
        steps = len(self.steps)
        for name in ("labels", "values", "rollouts"):
            if (
                name in self.model_fields_set
                and (entries := getattr(self, name)) is not None
                and len(entries) != steps
            ):
                raise ValueError(f"{steps} steps but {len(entries)} {name}. Give one for each step")
        if "labels" in self.model_fields_set and not steps:
            raise ValueError("a labelled trace needs at least 1 step")
        if self.answer_step is not None and self.answer_step >= steps:
            raise ValueError(f"`answer_step` is {self.answer_step}, but there is no such step")
        return self

    @property
    def steps(self) -> list[str]:
        """The segments that are scored, as text."""
        return step_texts(self.segments)

    @property
    def is_run(self) -> bool:
        return is_run(self.segments)

    @property
    def posed(self) -> Prompt:
        """What tells its problem from others. Runs of one `task_id` may each open in other words."""
        task = next((one for name, one in self.columns.items() if name.strip().lower() == "task_id"), None)
        if task is None or not self.is_run:
            return self.prompt
        rules = [one.content for one in as_messages(self.prompt) if one.role == "system"]
        return "\n".join([f"task {task}".removesuffix(".0"), *rules])  # a table may write 7 as 7.0

    @property
    def text(self) -> str:
        """All that the policy wrote."""
        return self.response or "\n".join(self.steps)

    @property
    def reasoning_steps(self) -> int:
        return len(self.steps or [""]) - 1 if self.answer_step is None else self.answer_step

    @property
    def problem(self) -> Problem:
        """Unchecked, since grading needs no prompt."""
        posed: dict[str, Any] = {name: getattr(self, name) for name in _POSED}
        posed |= {
            "answer": None if self.answer == "" else self.answer,
            "solution": self.get("solution") if self.own_task else None,
        }
        return Problem.model_construct(**posed)

    def cut(self, rule: SplitRule) -> "Trace":
        """With free text cut into steps."""
        return self if self.segments else self.model_copy(update={"segments": split_steps(self.text, rule)})

    def with_steps(self, steps: Sequence[Segment]) -> list[Segment]:
        """Other steps in the places of its own, with the same context between them."""
        left, segments = list(reversed(steps)), list[Segment]()
        for segment in self.segments:
            if left:
                segments.append(left.pop() if is_step(segment) else segment)
        return segments + left[::-1]

    @property
    def has_only_outcome(self) -> bool:
        """Whether it is a logged run, of which nothing is known but how it ended."""
        return self.correct is not None and all(label is None for label in self.labels) and self.is_run

    @property
    def first_error(self) -> int | Literal["unknown"] | None:
        """The first wrong step; None if all are right; "unknown" if an unlabelled step comes first."""
        for step, label in enumerate(self.labels):
            if not label:
                return "unknown" if label is None else step
        return None

    def _own_row(self, **dump: Any) -> dict[str, Any]:
        row = super()._own_row(**dump)
        if self.labels:
            return row
        return {
            "steps" if k == "completions" else k: v for k, v in row.items() if v != [] and k not in _OF_LABELS
        }


def labels_up_to(first_error: int | None, steps: int) -> list[bool | None]:
    """Right before the first error, and unlabelled after it."""
    error = steps if first_error is None else first_error
    return [None if step > error else step < error for step in range(steps)]


class Digest:
    """A hash of the records that pass through it."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def passing(self, records: Iterable[R]) -> Iterator[R]:
        for record in records:
            self._hash.update(record.essence().encode())
            yield record

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def digest(records: Iterable[Record]) -> str:
    for _ in (found := Digest()).passing(records):
        pass
    return str(found)


def columns_digest(records: Iterable[Record]) -> str:
    """A hash of their other columns, which `digest` leaves out."""
    return hashlib.sha256(json_line([record.columns for record in records]).encode()).hexdigest()[:16]
