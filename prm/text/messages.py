"""Prompts: text, or chat messages."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import Annotated, Any

from pydantic import BaseModel, Field, JsonValue, model_validator

from prm.text import marks

# Some templates write today's date, which would give a resumed run other prompts.
TEMPLATE_DATE = datetime(2025, 1, 1)


def is_none(value: object) -> bool:
    return value is None


Note = Annotated[str | None, Field(exclude_if=is_none)]
Tools = list[dict[str, JsonValue]]
# The role of a prompt's first message if that lists its tools, as JSON. So they go wherever the prompt does.
TOOLS = "tools"
ROLES = "system", "developer", "user", "assistant", "tool", "function"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# LLaMA-Factory and ms-swift give a call, and its result, roles of their own.
_CALLING, _ANSWERING = ("function_call", "tool_call"), ("observation", "tool_response")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_LINE_BREAK = re.compile(r"\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class Message(BaseModel, use_attribute_docstrings=True):
    """A chat message, in OpenAI's form or in ShareGPT's."""

    role: str
    """Who speaks: usually `system`, `user`, `assistant` or `tool`."""
    content: str = ""
    """The message's text. It may also be null, or a list of text parts."""
    reasoning_content: Note = None
    """The assistant's thinking before this message."""
    tool_calls: Annotated[list[dict[str, JsonValue]] | None, Field(exclude_if=is_none)] = None
    """The tools that the assistant calls, in OpenAI's form."""
    tool_call_id: Note = None
    """In a tool's message, the id of the call that it answers."""
    name: Note = None
    """The name of the speaker, or of the tool that answers."""

    @model_validator(mode="before")
    @classmethod
    def _from_other_forms(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        if "role" not in given and isinstance(speaker := given.get("from"), str):
            text = {"content": given["value"]} if "value" in given else {}
            given = {**given, **text, "role": _SHAREGPT_ROLES.get(speaker, speaker)}
        if (role := str(given.get("role")).strip().lower()) in ROLES:  # or an "Assistant" would go unscored
            given = {**given, "role": role}
        if role in _CALLING:
            given = {**given, "role": "assistant", "content": None, "tool_calls": given.get("content")}
        elif role in _ANSWERING:
            given = {**given, "role": "tool"}
        if given.get("role") == TOOLS and not are_tools(_parsed(given.get("content"))):
            raise ValueError("a message of the role `tools` must hold a list of tools, as JSON")
        if (content := given.get("content")) in (None, ""):
            content = given.get("refusal")
        thought = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
        if given.get("role") in ("tool", "function") and not _is_text(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        if isinstance(content, list):
            thinking = [p for p in content if isinstance(p, Mapping) and p.get("type") == "thinking"]
            thought = thought or "".join(_text_of(part.get("thinking")) for part in thinking)
            content = _text_of([part for part in content if part not in thinking])
        calls = _parsed(given.get("tool_calls")) or (
            {"function": _parsed(call)} if (call := given.get("function_call")) else None
        )
        calls = [calls] if isinstance(calls, Mapping) else calls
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
        return marks.with_thinking(
            self.reasoning_content, "\n".join(filter(None, [self.content, *self._written_calls]))
        )

    @property
    def entry(self) -> str:
        """As a PRM reads it in a run. Only a role or a call begins a line, so no text can pose as either."""
        speaker = f"{self.role} ({self.name})" if self.name and self.role != "tool" else self.role
        said = marks.with_thinking(self.reasoning_content, self.content)
        parts = [f"{speaker}: {said}" if said else f"{speaker}:", *self._written_calls]
        return "\n".join(_LINE_BREAK.sub(r"\g<0>  ", part) for part in parts)

    @property
    def _written_calls(self) -> list[str]:
        return [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in self.calls]


def _is_text(content: Any) -> bool:
    """Or parts of a message. A tool may give any other value."""
    if isinstance(content, list):
        return bool(content) and all(isinstance(part, Mapping) and _is_part(part) for part in content)
    return isinstance(content, str | None)


def _is_part(part: Mapping[str, Any]) -> bool:
    """A tool's own record may have such a `type` too, but then no key that holds the part."""
    held = " ".join(map(str, part))
    return bool(
        re.search("text|image|audio|video", str(part.get("type")))
        and re.search(r"\b(?:text|(?:input_)?(?:image|audio|video)(?:_url)?|source|data)\b", held)
    )


def _text_of(parts: Any) -> str:
    if not isinstance(parts, list):
        parts = [parts]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text can be read, and a part of this message is something else")
    return "".join(map(str, texts))


def _called(call: dict[str, Any]) -> dict[str, Any]:
    function = next((one for key in ("function", "custom") if isinstance(one := call.get(key), dict)), call)
    if not (name := function.get("name") or function.get("function")):  # an unknown form is shown whole
        return {"name": None, "arguments": {key: value for key, value in call.items() if key != "id"}}
    arguments: Any = next((one for key in _ARGUMENTS if (one := function.get(key)) not in (None, "")), {})
    return {"name": name, "arguments": _parsed(arguments)}


def _parsed(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


Prompt = str | Annotated[list[Message], Field(min_length=1, fail_fast=True)]


def prompt_text(prompt: Prompt) -> str:
    """A prompt as plain text. A lone user message reads the same as its content."""
    if isinstance(prompt, str):
        return prompt
    if [message.role for message in prompt] == ["user"]:
        return prompt[0].text
    if uses_tools(prompt):
        return "\n".join(message.entry for message in prompt)
    return "\n".join(f"{message.role}: {message.text}" for message in prompt)


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(one.tool_calls or one.role in (TOOLS, "tool", "function") for one in messages)


def in_call_order(segments: Sequence[str | Message]) -> list[str | Message]:
    """With the results of each turn's calls in the order of those, by their ids. A log may have any order."""
    ordered, ids = list[str | Message](), list[Any]()
    for are_results, group in groupby(segments, lambda one: getattr(one, "role", None) == "tool"):
        part: list[Any] = list(group)
        if not are_results:
            ids = [call.get("id") for call in getattr(part[-1], "tool_calls", None) or ()]
        elif all(one.tool_call_id in ids for one in part):
            part.sort(key=lambda one: ids.index(one.tool_call_id))
        ordered += part
    return ordered


def are_tools(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(tool, dict) for tool in value)


def with_tools(prompt: Any, tools: Any) -> Any:
    """The prompt, which need not be checked yet, with these tools in place of any that it had."""
    if not (tools is None or are_tools(tools)):
        raise ValueError("`tools` must be a list of objects, in OpenAI's form")
    if not (tools and isinstance(prompt, str | list)):
        return prompt
    messages = [Message.model_validate(one) for one in as_messages(prompt or [])]
    listed = Message(role=TOOLS, content=json.dumps(tools, ensure_ascii=False))
    return [listed, *(one for one in messages if one.role != TOOLS)]


def tools_apart(prompt: Prompt) -> tuple[list[Message], Tools]:
    """A prompt's messages and its tools, as a chat API takes them."""
    messages = as_messages(prompt)
    tools = [tool for one in messages if one.role == TOOLS for tool in json.loads(one.content)]
    return [one for one in messages if one.role != TOOLS], tools


def as_messages(prompt: Prompt) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def plain_prompt(prompt: Prompt) -> str:
    """The same for copies that differ in case, quotation marks, runs of spaces, tools or system message."""
    text = " ".join(one.text for one in as_messages(prompt) if one.role not in ("system", TOOLS))
    return " ".join(re.sub("['\"\u2018\u2019\u201c\u201d]", "", text).casefold().split())


def problem_key(prompt: Prompt) -> str:
    """A hash of `plain_prompt` without spaces. A held-out problem must not share it with a trained one."""
    plain = plain_prompt(prompt).replace(" ", "")
    return hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).hexdigest()
