"""Reading an agent's tokens back into messages.

The mask alone says what the policy wrote. The chat template only says which of the other text is markup.
"""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any, Self

from prm.errors import InputError
from prm.policies.chat_template import ChatTemplate, jinja
from prm.rl.tokens import TokenisedResponse
from prm.text import marks
from prm.text.messages import Message, Prompt, tools_apart
from prm.text.tool_calls import CallFormat

log = logging.getLogger(__name__)

_TOOL, _SAID = "probe_tool", "probe_said"
_HEARD = "probe\theard"  # the tab shows whether a template writes it as JSON


def read_run(tokenizer: Any, prompt: Prompt, response: TokenisedResponse) -> list[Message]:
    """An assistant's message for each of the response's turns, and after it what the agent was told."""
    source = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    reader = _reader(source, json.dumps(tokenizer.special_tokens_map, default=str))
    length = len(response.ids)
    while length and response.ids[length - 1] == tokenizer.pad_token_id:
        length -= 1
    messages = []
    for turn, following in zip_longest(response.turns, response.turns[1:]):
        between = response.ids[turn.stop : following.start if following else length]
        told = tokenizer.decode(between, clean_up_tokenization_spaces=False)
        reply = reader.reply(prompt, turn.text)
        messages += [reply, *reader.context(told, reply, turn.closed)]
    return messages


@dataclass(frozen=True)
class _Frame:
    """What a template writes around a message that lies between two of the assistant's."""

    opening: str = ""  # from inside the turn before, since trainers end that turn at different tokens
    separator: str = ""  # between two such messages
    closing: str = ""
    quoted: bool = False

    @classmethod
    def of(cls, template: ChatTemplate, reply: Message, heard: Message) -> Self:
        for count in (2, 1):
            with suppress(InputError):
                text = template.prompt([Message(role="user", content="?"), reply, *[heard] * count])
                parts = text.rpartition(_SAID)[2].replace(json.dumps(_HEARD), _HEARD).split(_HEARD)
                if _SAID in text and len(parts) == count + 1:
                    return cls(
                        parts[0], "".join(parts[1:-1]), _before_thinking(parts[-1]), _HEARD not in text
                    )
        return cls()

    def start(self, text: str, tool: str) -> int:
        """The length of the opening that the text has."""
        return _overlap(self.opening.replace(_TOOL, tool), text)

    def contents(self, text: str, tool: str, most: int) -> list[str]:
        """Only the outermost markup is taken off, so whatever a tool spelled stays in its message."""
        text = text[self.start(text, tool) :]
        ended = _before_thinking(text)
        text = ended[:-closing] if (closing := _overlap(ended, self.closing)) else text
        parts = text.split(self.separator) if self.separator.strip() else [text]
        return [
            _unquoted(part) if self.quoted else part for part in (parts if len(parts) <= most else [text])
        ]


class _Reader:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        call = {"id": "call00000", "type": "function", "function": {"name": _TOOL, "arguments": {"a": _SAID}}}
        self._result = _Frame.of(
            template,
            Message.model_validate({"role": "assistant", "tool_calls": [call]}),
            Message(role="tool", content=_HEARD, name=_TOOL, tool_call_id="call00000"),
        )
        self._user = _Frame.of(
            template, Message(role="assistant", content=_SAID), Message(role="user", content=_HEARD)
        )
        # A template that knows no tools writes their role as it does any other.
        self._any_role = replace(self._user, opening=self._user.opening.replace("user", "tool"))

    def reply(self, prompt: Prompt, text: str) -> Message:
        try:
            if message := self._template.read(prompt, text):
                return message
        except InputError:
            _warn_of_unread_calls()
        return CallFormat().read(text, tools_apart(prompt)[1])

    def context(self, text: str, reply: Message, closed: bool) -> list[Message]:
        """All that follows one turn has one role: a header inside it may be a tool's forgery."""
        tool = str(reply.calls[0]["name"]) if reply.calls else _TOOL
        frame = max(self._result, self._user, self._any_role, key=lambda one: one.start(text, tool))
        if not frame.start(text, tool):  # the trainer added it as it is
            text = marks.without_end(text).strip()
            return [Message(role="tool", content=text)] if text else []
        role = "user" if frame is self._user and closed and not reply.calls else "tool"
        return [Message(role=role, content=one) for one in frame.contents(text, tool, len(reply.calls))]


@lru_cache(maxsize=8)
def _reader(source: str, special_tokens: str) -> _Reader:
    return _Reader(ChatTemplate(jinja(source, json.loads(special_tokens)) if source else None))


def _overlap(first: str, second: str) -> int:
    """The length of the longest text that ends one and begins the other, if it holds a whole mark."""
    sizes = range(min(len(first), len(second)), 0, -1)
    shared = next((second[:size] for size in sizes if first.endswith(second[:size])), "")
    return len(shared) if {"<", ">"} <= set(shared) or {"[", "]"} <= set(shared) else 0


def _before_thinking(text: str) -> str:
    """A template may begin the assistant's thinking for it, or skip it, as the trainer has chosen."""
    for start, stop, _ in reversed(list(marks.thinking_marks(text))):
        text = text if text[stop:].strip() else text[:start]
    return text


def _unquoted(text: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), str):
            return value
    return text


@cache
def _warn_of_unread_calls() -> None:
    log.warning("The tool calls of the policy's chat template cannot be read, so the PRM gets them as text.")
