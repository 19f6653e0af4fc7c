"""What a model's chat template writes around a prompt and a reply, found by rendering it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from pydantic import TypeAdapter

from prm.errors import InputError
from prm.text import marks
from prm.text.messages import TEMPLATE_DATE, Message, Prompt, as_messages, prompt_text

_ASKED, _THOUGHT, _SAID = "\ue000", "\ue001", "\ue002"
_MESSAGES = TypeAdapter(list[Message])

# From messages, and whether the assistant's header follows them, to text. A refusal is an `InputError`.
Render = Callable[[list[dict[str, Any]], bool], str]


def jinja(source: str, variables: Mapping[str, Any]) -> Render:
    """Renders as transformers does. `variables` are the special tokens, and such as `enable_thinking`."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    dated = re.sub(
        r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source
    )

    def render(chat: list[dict[str, Any]], answered: bool) -> str:
        try:
            texts, _ = render_jinja_template(
                [chat], chat_template=dated, add_generation_prompt=answered, **variables
            )
        except (TemplateError, TypeError) as error:
            start = str(chat[-1]["content"])[:60]
            raise InputError(f"The policy's chat template refuses the prompt {start!r}: {error}") from None
        return str(texts[0])

    return render


class ChatTemplate:
    """Without `render`, a prompt is followed by a newline."""

    def __init__(self, render: Render | None) -> None:
        self._render = render
        self._prompt = lru_cache(maxsize=4096)(self._prompt_from_json)  # a problem's rollouts share it

    def prompt(self, prompt: Prompt) -> str:
        if not self._render:
            return prompt_text(prompt) + "\n"
        return self._prompt(_MESSAGES.dump_json(as_messages(prompt)))

    def opens_thinking(self, prompt: Prompt) -> bool:
        return bool(self._render and marks.left_open(self.prompt(prompt)))

    def begun(self, prompt: Prompt, prefix: str) -> str:
        """What follows the prompt once the reply has reached `prefix`.

        It is not rendered as a message, since some templates would drop its thinking.
        """
        opening = marks.opens_thinking(prefix)
        if self.opens_thinking(prompt):
            return prefix[opening:].removeprefix("\n") if opening else prefix
        thinks = marks.THINKING.search(prefix) and not self.lead.isspace()
        has_lead = prefix.startswith(self.lead) or self.lead.startswith(prefix)
        return prefix if thinks or has_lead else self.lead + prefix

    def reply(self, prompt: Prompt, response: str) -> str:
        """What follows the prompt in a whole reply, up to the turn's end."""
        response = marks.without_end(response)
        thought, said = marks.split_thinking(response)
        opened, closes = self.opens_thinking(prompt), marks.closes_thinking(response)
        if said and (self._with_thinking or not (thought or opened)):
            written = self._written(
                as_messages(prompt), said.lstrip("\n") if closes else response, thought if closes else ""
            )
            if written and (closes == marks.closes_thinking(written) or not closes):
                return written
        if opened and not closes:  # or the policy would learn never to close the block
            closer = dict(marks.THINKING_PAIRS).get(marks.left_open(self.prompt(prompt)), marks.THINK_CLOSE)
            response = f"\n{closer}\n\n{response}"
        return self.begun(prompt, response)

    @cached_property
    def lead(self) -> str:
        """What the template puts before a reply's text: a space, an empty thought, or a channel's name."""
        return (self._written(as_messages(_ASKED), _SAID, "") or "").partition(_SAID)[0]

    @cached_property
    def own_text(self) -> list[str]:
        """All that the template itself writes inside a reply."""
        return [
            part
            for part in [self.lead, *re.split(f"[{_THOUGHT}{_SAID}]", self._with_thinking)]
            if part.strip()
        ]

    @cached_property
    def after_reply(self) -> str:
        """The text after a reply. Where nothing closes a turn, the next one's header does."""
        turns = [Message(role="user", content=_ASKED), Message(role="assistant", content=_SAID)]
        for chat in (turns, [*turns, turns[0]]):
            with suppress(InputError):
                if after := self._text(chat, False).partition(_SAID)[2].partition(_ASKED)[0].rstrip():
                    return after
        return ""

    @cached_property
    def _with_thinking(self) -> str:
        """A reply that thinks, if the template has a form of its own for that."""
        written = self._written(as_messages(_ASKED), _SAID, _THOUGHT) or ""
        return written if _THOUGHT in written else ""

    def _written(self, turns: list[Message], said: str, thought: str) -> str | None:
        """None if the template does not write a reply as it would be sampled: after the prompt."""
        with suppress(InputError):
            reply = Message(role="assistant", content=said, reasoning_content=thought)
            start, whole = self.prompt(turns), self._text([*turns, reply], False).rstrip()
            end = self.after_reply if whole.endswith(self.after_reply) else ""
            if whole.startswith(start) and said.strip() in whole[len(start) :]:
                return whole[len(start) : len(whole) - len(end)]
        return None

    def _prompt_from_json(self, messages: bytes) -> str:
        return self._text(_MESSAGES.validate_json(messages), True)

    def _text(self, messages: list[Message], answered: bool) -> str:
        if not self._render:
            return ""
        return self._render([_as_dict(message, self._takes_parts) for message in messages], answered)

    @cached_property
    def _takes_parts(self) -> bool:
        """Some templates, such as Llama Guard's, silently drop content that is not a list of parts."""

        def shows(parts: bool) -> bool:
            with suppress(InputError):
                assert self._render
                return _ASKED in self._render([_as_dict(as_messages(_ASKED)[0], parts)], False)
            return False

        return not shows(False) and shows(True)


def _as_dict(message: Message, parts: bool) -> dict[str, Any]:
    turn = message.model_dump()
    if message.reasoning_content:  # each family has its own name for it
        turn |= dict.fromkeys(("thinking", "reasoning"), message.reasoning_content)
    if message.tool_calls:  # templates take the arguments as an object
        turn["tool_calls"] = [
            call | {"function": called}
            for call, called in zip(message.tool_calls, message.calls, strict=True)
        ]
    return turn | ({"content": [{"type": "text", "text": message.content}]} if parts else {})
