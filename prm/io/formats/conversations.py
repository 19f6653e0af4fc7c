"""Rows that hold a conversation: messages, a system message and earlier turns all belong to the prompt."""

import re
from typing import Any

from prm.io.formats import fields
from prm.io.formats.row import Row, first_name, unpacked
from prm.text.messages import Message

CHAT = ("messages", "conversations")
_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def add_conversation(row: Row) -> None:
    """The assistant's last message goes under `reply`."""
    _from_messages(row)
    if first_name(row, *fields.PROMPT):
        _add_earlier_turns(row)
        return
    for side in ("chosen", "rejected"):  # Anthropic's HH writes each as a whole transcript
        if isinstance(text := dict.get(row, side), str) and _HH_TURN.match(text):
            _, *parts = _HH_TURN.split(text)
            turns = zip(parts[::2], parts[1::2], strict=True)
            row[side] = [_turn("user" if name == "Human" else "assistant", said) for name, said in turns]


def is_rated_chat(turns: Any) -> bool:
    """RLHFlow's form, in which the assistant only ever says + or -."""
    replies = [
        one.get("content") for one in turns if isinstance(one, dict) and one.get("role") == "assistant"
    ]
    return bool(replies) and all(str(reply).strip() in ("+", "-") for reply in replies)


def _from_messages(row: Row) -> None:
    seen = dict(row)
    column, asked = first_name(seen, *CHAT), first_name(seen, *fields.PROMPT)
    if not (column and fields.is_chat(turns := unpacked(seen[column]))) or is_rated_chat(turns):
        return
    messages = list(map(Message.model_validate, turns))
    reply = messages.pop() if messages[-1].role == "assistant" else None
    # A column for the prompt may only repeat the first turn or the last.
    if not asked or (len(messages) > 1 and any(message.content == seen[asked] for message in messages)):
        row.put("prompt", [message.model_dump() for message in messages], column, asked)
    if reply and not first_name(seen, "chosen"):
        row.put("reply", reply.text, column)


def _add_earlier_turns(row: Row) -> None:
    seen = dict(row)
    history, system = unpacked(seen.get("history")) or [], first_name(seen, "system", "system_prompt")
    # In Qwen's evaluation output, `system` is only how the candidates were sampled.
    if not (system and str(seen[system]).strip()) or {"code", "pred"} <= seen.keys():
        system = None
    if not (history or system):
        return
    turns = [_turn("user", prompt)] if isinstance(prompt := fields.prompt(seen), str) else list(prompt)
    if not fields.is_chat(history):  # pairs of a question and its reply
        history = [
            turn for asked, said in history for turn in (_turn("user", asked), _turn("assistant", said))
        ]
    if Message.model_validate(turns[0]).role == "system":
        first, system = [turns.pop(0)], None
    else:
        first = [_turn("system", seen[system])] if system else []
    row.put("prompt", [*first, *history, *turns], first_name(seen, *fields.PROMPT), system, "history")


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}
