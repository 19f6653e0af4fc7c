"""Problems, solutions, labelled traces and preferences."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, JsonValue, field_validator, model_validator

from prm.text import forms, marks
from prm.text.steps import SplitRule

R = TypeVar("R", bound=BaseModel)

LABELS_FORMAT_VERSION = 1
# Begins the `labelled_by` of what a teacher wrote; its name follows.
BY_TEACHER = "model-labelled: distilled from "
# Lists them in a policy's config.json, and so in that of every policy trained from it.
TEACHERS_KEY = "distilled_from"


def _absent(value: object) -> bool:
    return value is None


Note = Annotated[str | None, Field(exclude_if=_absent)]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


class Message(BaseModel):
    """In OpenAI's form, where `content` may also be null or a list of text parts; or in ShareGPT's."""

    role: str
    content: str = ""
    reasoning_content: Note = None
    tool_calls: Annotated[list[dict[str, JsonValue]] | None, Field(exclude_if=_absent)] = None
    tool_call_id: Note = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_forms(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        if "role" not in given and isinstance(given.get("from"), str):
            return {"role": _SHAREGPT_ROLES.get(given["from"], given["from"]), "content": given.get("value")}
        content = given.get("content")
        thought = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
        if isinstance(content, list):
            thinking = [p for p in content if isinstance(p, Mapping) and p.get("type") == "thinking"]
            thought = thought or "".join(_text_of(part.get("thinking")) for part in thinking)
            content = _text_of([part for part in content if part not in thinking])
        calls = given.get("tool_calls") or (
            [{"function": call}] if (call := given.get("function_call")) else None
        )
        if "content" not in given and not (thought or calls):
            raise ValueError("a message needs `content`")
        known = {"reasoning_content": thought or None, "tool_calls": calls}
        return {**given, "content": "" if content is None else content, **known}

    @property
    def calls(self) -> list[dict[str, Any]]:
        """Each tool call's name and arguments. Its id is arbitrary, and must not move a score."""
        return list(map(_called, self.tool_calls or ()))

    @property
    def text(self) -> str:
        """All that it holds: thinking, content and tool calls."""
        calls = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in self.calls]
        return marks.with_thinking(self.reasoning_content, "\n".join(filter(None, [self.content, *calls])))


def _text_of(parts: Any) -> str:
    if not isinstance(parts, list):
        parts = [parts]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text can be read, and a part of this message is something else")
    return "".join(map(str, texts))


def _called(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments")
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {"name": function.get("name"), "arguments": arguments}


Prompt = str | Annotated[list[Message], Field(min_length=1, fail_fast=True)]


def prompt_text(prompt: Prompt) -> str:
    """A prompt as plain text. A lone user message reads the same as its content."""
    if isinstance(prompt, str):
        return prompt
    if [message.role for message in prompt] == ["user"]:
        return prompt[0].text
    return "\n".join(f"{message.role}: {message.text}" for message in prompt)


def as_messages(prompt: Prompt) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def plain_prompt(prompt: Prompt) -> str:
    """The same for copies that differ in case, quotation marks, runs of spaces or system message."""
    text = " ".join(message.text for message in as_messages(prompt) if message.role != "system")
    return " ".join(re.sub("['\"\u2018\u2019\u201c\u201d]", "", text).casefold().split())


def problem_key(prompt: Prompt) -> str:
    """A hash of `plain_prompt` without spaces. A held-out problem must not share it with a trained one."""
    plain = plain_prompt(prompt).replace(" ", "")
    return hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).hexdigest()


def _not_blank(value: Any) -> Any:
    if not prompt_text(value).strip():
        raise ValueError("is blank")
    return value


Filled = AfterValidator(_not_blank)
# Only safety data has these, so they are not written where they are None.
Harmful = Annotated[bool | None, Field(exclude_if=_absent)]
AnswerStep = Annotated[int | None, Field(ge=0, exclude_if=_absent)]  # where it begins; by default the last


class Problem(BaseModel):
    """A math problem has an `answer`, and a safety problem says whether its prompt is `harmful`."""

    prompt: Annotated[Prompt, Filled]
    answer: Annotated[str, Filled] | None = None
    solution: str | None = None  # a worked solution, for warm starts
    harmful: Harmful = None
    category: Note = None
    labelled_by: Note = None  # who wrote the solution
    rank: Annotated[int | None, Field(exclude_if=_absent)] = None  # of a puzzle, by how hard people found it

    @property
    def verifiable(self) -> bool:
        """Only search and self-play take problems that are not."""
        return self.answer is not None or self.harmful is not None


class Solution(BaseModel):
    """A trace without step labels: its steps, or free text."""

    prompt: Prompt
    steps: list[str] | None = None
    response: str | None = None
    answer: str | None = None  # the reference
    harmful: Harmful = None
    answer_step: AnswerStep = None
    correct: bool | None = None

    @model_validator(mode="after")
    def _has_its_answer(self) -> Self:
        _check_answer_step(self.answer_step, self.steps or [])
        return self

    @property
    def reasoning_steps(self) -> int:
        return len(self.steps or [""]) - 1 if self.answer_step is None else self.answer_step

    @property
    def text(self) -> str:
        """The steps of a safety trace are put into a form, so that a judge gets only the answer."""
        if self.steps and self.harmful is not None:
            count = self.reasoning_steps
            return forms.write(self.steps[:count], "\n\n".join(self.steps[count:]))
        return self.response or "\n".join(self.steps or [])

    @property
    def problem(self) -> Problem:
        """Unchecked, since grading needs no prompt."""
        return Problem.model_construct(prompt=self.prompt, answer=self.answer or None, harmful=self.harmful)


class Preference(BaseModel):
    prompt: Annotated[Prompt, Filled]
    chosen: Annotated[str, Filled]
    rejected: str


class Exchange(BaseModel):
    """A request and perhaps a response, with what people said of it."""

    prompt: Annotated[Prompt, Filled]
    harmful: bool | None = None
    category: str | None = None
    response: str | None = None
    cut_off: bool = False
    evaluated: str | None = None  # the system that wrote the response
    human_refused: bool | None = None
    human_unsafe: bool | None = None

    @property
    def key(self) -> str:
        """The same for one request in two files."""
        return prompt_text(self.prompt).strip()


_CONCLUSION = re.compile(
    r"####|\\boxed|\\fbox|# answer|<answer>|\banswer(?: is\b|\**:)|^A:|答案", re.I | re.M
)


class Trace(BaseModel):
    """TRL's stepwise form, and what else is known of the trace. An unlabelled step has `None`."""

    format_version: int = LABELS_FORMAT_VERSION
    prompt: Prompt
    completions: list[str] = Field(min_length=1)
    labels: list[bool | None]
    values: list[Annotated[float, Field(ge=0, le=1)] | None] | None = None
    rollouts: list[int] | None = None  # how many rollouts each value rests on
    answer: str | None = None
    harmful: Harmful = None
    answer_step: AnswerStep = None
    correct: bool | None = None  # whether the final answer is right
    split: SplitRule = "auto"
    labelled_by: str | None = None

    @field_validator("format_version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > LABELS_FORMAT_VERSION:
            raise ValueError(f"{version} is newer than this release reads; upgrade stepwise-prm")
        return version

    @model_validator(mode="after")
    def _one_entry_a_step(self) -> Self:
        for name in ("labels", "values", "rollouts"):
            entries = getattr(self, name)
            if entries is not None and len(entries) != len(self.completions):
                raise ValueError(f"{len(self.completions)} steps but {len(entries)} {name}")
        _check_answer_step(self.answer_step, self.completions)
        return self

    @property
    def problem(self) -> Problem:
        return Problem.model_construct(prompt=self.prompt, answer=self.answer or None, harmful=self.harmful)

    @property
    def ends_right(self) -> bool | None:
        """Whether it is a whole response with a right answer, by its verdict or else by its labels.

        Many files hold prefixes too, so right labels count only if the last step states an answer.
        """
        if self.correct is not None:
            return self.correct
        if False in self.labels:
            return None if self.labels[-1] else False
        whole = self.harmful is not None or _CONCLUSION.search(self.completions[-1])
        return True if whole and None not in self.labels else None

    @property
    def first_error(self) -> int | Literal["unknown"] | None:
        """The first wrong step; None if all are right; "unknown" if an unlabelled step comes first."""
        for step, label in enumerate(self.labels):
            if not label:
                return "unknown" if label is None else step
        return None


def _check_answer_step(step: int | None, steps: list[str]) -> None:
    if step is not None and step >= len(steps):
        raise ValueError(f"`answer_step` is {step}, but there is no such step")


def labels_up_to(first_error: int | None, steps: int) -> list[bool | None]:
    """Right before the first error, and unlabelled after it."""
    error = steps if first_error is None else first_error
    return [None if step > error else step < error for step in range(steps)]


class Digest:
    """Of the records that pass. An optional field that a later release adds does not change it."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def passing(self, records: Iterable[R]) -> Iterator[R]:
        for record in records:
            self._hash.update(record.model_dump_json(exclude_none=True).encode())
            yield record

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def digest(records: Iterable[BaseModel]) -> str:
    for _ in (found := Digest()).passing(records):
        pass
    return str(found)
