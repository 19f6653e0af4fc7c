"""Reading tool calls out of what a model wrote. Its way of writing them is found by rendering its template.

A policy does that itself: for a prompt that has tools (see `with_tools`), `Completion.message` is the reply.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any, Self

from prm.text import marks
from prm.text.messages import Message, Tools

Call = dict[str, Any]  # its `name` and `arguments`
# Gives a reply that only makes these calls, as the template writes it; or None if that refuses.
WriteCalls = Callable[[list[Call]], str | None]

_NAME, _KEYS, _VALUES = "probe_name", ("probe_a", "probe_b"), ("probe_x", "probe_y")
_PROBE = {"name": _NAME, "arguments": dict(zip(_KEYS, _VALUES, strict=True))}
_TYPED = {"name": "f", "arguments": {"a": "12", "b": 3, "c": [1, "x y"], "d": True}}
_TYPED_TOOL: Tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}]
_TAG = re.compile(r"<tool_call>\s*(?=\{)")
# The rest of a call, after its arguments.
_CLOSING = re.compile(r'(?:[\s}\],`]|"id": ?"\w*"|</[^<>]{1,40}>|<[|\uff5c][^<>]{1,40}>|\[/[A-Z_]{1,40}\])*')
_WORD = re.compile(r"\w")
_JSON = json.JSONDecoder(strict=False)
# gpt-oss goes from its thinking straight to a call.
_ADDRESSED = re.compile(r"(?:<\|end\|>)?(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)?(?= to=functions\.)")


@dataclass(frozen=True)
class CallFormat:
    """A call is its opening, a name, and arguments: either one JSON object, or pairs of a key and a value.

    With no `call`, it is a JSON object in `<tool_call>` tags. That form is always read.
    """

    call: re.Pattern[str] | None = None  # up to the arguments
    pair: re.Pattern[str] | None = None  # up to a value
    value_end: str = ""
    lead: str = ""  # before the first call only

    @classmethod
    def of(cls, write: WriteCalls) -> Self | None:
        """None if the template's calls cannot be read back."""
        opening, _, rest = marks.after_thinking(write([_PROBE]) or "").partition(_NAME)
        between = (write([_PROBE] * 2) or "").split(_NAME)[1:-1]
        shared = _common_suffix(opening, *between[:1]).lstrip()
        found, lead = cls(), opening.removesuffix(shared).strip()
        if shared.strip() and (start := rest.find(f'{{"{_KEYS[0]}"')) >= 0:
            # Between marks, a model does not keep to its template's order.
            middle = _loosely(rest[:start]) if '"' in rest[:start] else r"[^{]{0,80}"
            found = cls(re.compile(rf"{_loosely(shared)}([\w.-]+){middle}(?=\{{)"), lead=lead)
        elif shared.strip() and len(parts := re.split("|".join(_KEYS + _VALUES), rest)) == 5:
            key_start = _common_suffix(parts[0], parts[2]).lstrip(">").strip()
            call = rf"{_loosely(shared)}([\w.-]+){_loosely(parts[0].rstrip().removesuffix(key_start))}"
            pair = rf"\s*{_loosely(key_start)}([^<>\n]{{1,200}}?){re.escape(parts[1])}"
            value_end = parts[2].rstrip().removesuffix(key_start).rstrip()
            found = cls(re.compile(call), re.compile(pair), value_end, lead)
        return found if found.read(write([_TYPED]) or "", _TYPED_TOOL).calls == [_TYPED] else None

    def read(self, text: str, tools: Tools, turn: int = 0) -> Message:
        """The reply as a message. A call that cannot be read stays text. `turn` makes call ids unique."""
        thought, said = marks.split_thinking(_ADDRESSED.sub(marks.THINK_CLOSE, text, 1))
        calls = self._calls(said, tools)
        content = said
        if calls:  # all that it wrote stays, so that a PRM sees it
            gaps = (
                said[a.stop : b.start]
                for a, b in pairwise([*(span for span, _ in calls), range(len(said), 0)])
            )
            after = [text for gap in gaps if _WORD.search(text := _CLOSING.sub("", gap, 1))]
            content = "\n".join([said[: calls[0][0].start].rstrip().removesuffix(self.lead), *after])
        written = [
            {
                "id": f"call{turn:03d}{number:02d}",  # Mistral's template takes just nine letters and digits
                "type": "function",
                "function": {
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                },
            }
            for number, (_, call) in enumerate(calls)
        ]
        return Message.model_validate(
            {
                "role": "assistant",
                "content": content.strip(),
                "reasoning_content": thought,
                "tool_calls": written,
            }
        )

    def _calls(self, text: str, tools: Tools) -> list[tuple[range, Call]]:
        """Each, and where it is."""
        return list(_tagged(text)) or list(self._own(text, tools))

    def _own(self, text: str, tools: Tools) -> Iterator[tuple[range, Call]]:
        position = 0
        while self.call and (found := self.call.search(text, position)):
            arguments, position = (
                self._pairs(text, found.end(), _text_keys(tools, found[1]))
                if self.pair
                else _object(text, found.end())
            )
            if arguments is None:
                return
            yield range(found.start(), position), {"name": found[1], "arguments": arguments}

    def _pairs(self, text: str, position: int, text_keys: set[str]) -> tuple[dict[str, Any] | None, int]:
        arguments: dict[str, Any] = {}
        while self.pair and (found := self.pair.match(text, position)):
            if (stop := text.find(self.value_end, found.end())) < 0:
                return None, position
            key, value, position = found[1], text[found.end() : stop], stop + len(self.value_end)
            arguments[key] = value if key in text_keys else _literal(value)
        return arguments, position


def _tagged(text: str) -> Iterator[tuple[range, Call]]:
    position = 0
    while found := _TAG.search(text, position):
        call, position = _object(text, found.end())
        # Arguments under another key would be lost, and the tool called without them.
        arguments = call and call.get("arguments", {} if call.keys() == {"name"} else None)
        if not (call and isinstance(call.get("name"), str) and isinstance(arguments, dict)):
            return
        yield range(found.start(), position), {"name": call["name"], "arguments": arguments}


def _object(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    with suppress(ValueError, RecursionError):
        value, stop = _JSON.raw_decode(text, start)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # or no file could hold it
        return value, stop
    return None, start


def _literal(text: str) -> Any:
    """As JSON or Python writes a value, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            json.dumps(value := parse(text), ensure_ascii=False, allow_nan=False).encode()
            return value
    return text


def _text_keys(tools: Tools, name: str) -> set[str]:
    """The tool's parameters that are text, even if they look like numbers."""
    described: list[Any] = [tool.get("function", tool) for tool in tools]
    with suppress(LookupError, TypeError, AttributeError, StopIteration):
        parameters = next(one for one in described if one["name"] == name)["parameters"]["properties"]
        return {key for key, kind in parameters.items() if "string" in str(kind.get("type"))}
    return set()


def common_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071


def _common_suffix(*texts: str) -> str:
    return common_start(*(text[::-1] for text in texts))[::-1]


def _loosely(text: str) -> str:
    """A pattern for it with any spacing."""
    return r"\s{0,8}".join(map(re.escape, re.split(r"\s+", text)))
