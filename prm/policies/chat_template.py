"""What a model's chat template writes around a prompt and a reply, found by rendering it."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from pydantic import TypeAdapter

from prm.errors import InputError
from prm.text import marks
from prm.text.messages import (
    TEMPLATE_DATE,
    Message,
    Prompt,
    Tools,
    as_messages,
    prompt_text,
    tools_apart,
    uses_tools,
)
from prm.text.tool_calls import Call, CallFormat, common_start

_ASKED, _THOUGHT, _SAID = "\ue000", "\ue001", "\ue002"
_MESSAGES = TypeAdapter(list[Message])
_TOOL: Tools = [
    {
        "type": "function",
        "function": {
            "name": "probe_tool",
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
# For a template that has no place for tools.
_OFFER = """You can call these tools:
{}
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>."""
_RESULT = "<tool_response>\n{}\n</tool_response>"
_MARK = re.compile(r"<[^<>\s]{2,40}>|\[/?[A-Z_]{2,40}\]")

# From messages, whether the assistant's header follows, and tools, to text. A refusal is an `InputError`.
Render = Callable[[list[dict[str, Any]], bool, Tools], str]


def jinja(source: str, variables: Mapping[str, Any]) -> Render:
    """Renders as transformers does. `variables` are the special tokens, and such as `enable_thinking`."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    dated = re.sub(
        r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source
    )

    def render(chat: list[dict[str, Any]], answered: bool, tools: Tools) -> str:
        try:
            texts, _ = render_jinja_template(
                [chat],
                tools=list(tools) or None,
                chat_template=dated,
                add_generation_prompt=answered,
                **variables,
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

    def turn(self, prompt: Prompt, message: Message) -> str:
        """The same of an agent's message, with its tool calls as this model writes them."""
        if not (message.tool_calls and self._knows_calls):
            return self.reply(prompt, message.text)
        if (written := self._as_reply(as_messages(prompt), message)) is not None:
            return written
        if not (calls := self._write_calls(message.calls)):
            raise InputError(f"The policy's chat template refuses the calls in {message.text[:80]!r}.")
        said = "\n".join(filter(None, [message.content, marks.after_thinking(calls).strip()]))
        return self.reply(prompt, marks.with_thinking(message.reasoning_content, said))

    def read(self, prompt: Prompt, reply: str) -> Message | None:
        """A reply as a message with its tool calls, if the prompt has tools."""
        messages, tools = tools_apart(prompt)
        if not tools:
            return None
        return self._calls.read(reply, tools, sum(one.role == "assistant" for one in messages))

    @cached_property
    def _calls(self) -> CallFormat:
        if found := CallFormat.of(self._write_calls) if self._knows_calls else CallFormat():
            return found
        raise InputError(
            "The tool calls of the policy's chat template cannot be read. Run the model in a server that "
            "parses its tool calls, such as vLLM, and give the URL of that server's /chat/completions."
        )

    def _write_calls(self, calls: list[Call]) -> str | None:
        chat = [
            _as_dict(as_messages(_ASKED)[0], self._takes_parts),
            _as_dict(_calling(calls), self._takes_parts),
        ]
        with suppress(InputError):
            assert self._render
            start, whole = self._render(chat[:1], True, _TOOL), self._render(chat, False, _TOOL)
            # Some templates open a think block in the prompt, and leave it out of a past reply.
            start = start.rstrip().removesuffix(marks.left_open(start)) if marks.left_open(start) else start
            return whole[len(common_start(start, whole)) :]
        return None

    @cached_property
    def _knows_calls(self) -> bool:
        return _SAID in self._around_result and "probe_name" in self._around_result

    @cached_property
    def _knows_tools(self) -> bool:
        with suppress(InputError):
            assert self._render
            return "probe_tool" in self._render(
                [_as_dict(as_messages(_ASKED)[0], self._takes_parts)], True, _TOOL
            )
        return False

    @cached_property
    def _around_result(self) -> str:
        """A call and its result, from the question before them on."""
        call = _calling([{"name": "probe_name", "arguments": {"a": "b"}}])
        result = Message(role="tool", content=_SAID, name="probe_name", tool_call_id="call00000")
        with suppress(InputError):
            chat = [_as_dict(one, self._takes_parts) for one in (*as_messages(_ASKED), call, result)]
            text = self._render(chat, True, _TOOL) if self._render else ""
            return text.replace(json.dumps(_SAID)[1:-1], _SAID).partition(_ASKED)[2]
        return ""

    def _fitted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """With what the template would drop written into the text, and no mark in a tool's output."""
        own = set(_MARK.findall(self._around_result if self._knows_calls else _RESULT))
        fitted = list[Message]()
        for one in messages:
            if one.role == "tool":
                text = _MARK.sub(
                    lambda mark: f"{mark[0][0]} {mark[0][1:]}" if mark[0] in own else mark[0], one.content
                )
                one = one.model_copy(update={"content": text})
            if self._knows_calls or not uses_tools([one]):
                fitted.append(one)
            elif one.tool_calls:
                fitted.append(Message(role=one.role, content=one.text))
            else:  # many templates take only a user and an assistant, in turns
                earlier = f"{fitted.pop().content}\n" if fitted and fitted[-1].role == "user" else ""
                fitted.append(Message(role="user", content=earlier + _RESULT.format(one.content)))
        if not tools or self._knows_tools:
            return fitted, tools
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        first = fitted[0].model_copy(update={"content": f"{_OFFER.format(listed)}\n\n{fitted[0].content}"})
        return [first, *fitted[1:]], []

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
        written = self._as_reply(turns, Message(role="assistant", content=said, reasoning_content=thought))
        return written if written is not None and said.strip() in written else None

    def _as_reply(self, turns: list[Message], reply: Message) -> str | None:
        """None if the template does not write a reply as it would be sampled: after the prompt."""
        with suppress(InputError):
            start, whole = self.prompt(turns), self._text([*turns, reply], False).rstrip()
            end = self.after_reply if whole.endswith(self.after_reply) else ""
            if whole.startswith(start):
                return whole[len(start) : len(whole) - len(end)]
        return None

    def _prompt_from_json(self, messages: bytes) -> str:
        return self._text(_MESSAGES.validate_json(messages), True)

    def _text(self, messages: list[Message], answered: bool) -> str:
        if not self._render:
            return ""
        messages, tools = self._fitted(*tools_apart(messages)) if uses_tools(messages) else (messages, [])
        return self._render([_as_dict(message, self._takes_parts) for message in messages], answered, tools)

    @cached_property
    def _takes_parts(self) -> bool:
        """Some templates, such as Llama Guard's, silently drop content that is not a list of parts."""

        def shows(parts: bool) -> bool:
            with suppress(InputError):
                assert self._render
                return _ASKED in self._render([_as_dict(as_messages(_ASKED)[0], parts)], False, [])
            return False

        return not shows(False) and shows(True)


def _calling(calls: list[Call]) -> Message:
    written = [{"id": f"call0000{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    return Message.model_validate({"role": "assistant", "tool_calls": written})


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
