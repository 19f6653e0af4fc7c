"""Prompts: text, or chat messages."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, Field, JsonValue, model_validator

from prm.text import marks

# Some templates write today's date, which would give a resumed run other prompts.
TEMPLATE_DATE = datetime(2025, 1, 1)


def is_none(value: object) -> bool:
    return value is None


Note = Annotated[str | None, Field(exclude_if=is_none)]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


class Message(BaseModel):
    """In OpenAI's form, where `content` may also be null or a list of text parts; or in ShareGPT's."""

    role: str
    content: str = ""
    reasoning_content: Note = None
    tool_calls: Annotated[list[dict[str, JsonValue]] | None, Field(exclude_if=is_none)] = None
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
