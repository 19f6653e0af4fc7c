"""From a file's columns to ours: the whole prompt, however many columns it is spread over."""

import json
import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from prm.data import fields, safety_rows
from prm.data.records import Message
from prm.data.row import Row, as_text, first_name, unpacked
from prm.data.text_rows import column_name

STEP_TAG = "ки"
CONTEXT, CHOICES, CHAT = (
    ("body", "context", "passage", "story"),
    ("choices", "options"),
    ("messages", "conversations"),
)
# A column that the user names hides the others of its kind.
_RIVALS = {
    "steps": fields.STEPS,
    "label": fields.LABELS,
    "first_error": fields.LABELS,
    "response": ("responses", *fields.STEPS),
    "responses": ("response", *fields.STEPS),
}
_RESPONSES = (*fields.STEPS, "response", "responses", "outputs", "candidates", "generations", "samples")
_LETTERED = re.compile(r"\(?([A-Za-z]) ?[).:] ?")
_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def named(given: Any, columns: Mapping[Any, str]) -> Row:
    """The row under the names that the user gave with `--column`."""
    if isinstance(given, ValueError):
        raise given
    if not isinstance(given, dict):
        raise ValueError(f"expected a JSON object, found {type(given).__name__}")
    json.dumps(given, ensure_ascii=False, default=str).encode()
    values = {column_name(key): value for key, value in given.items()}
    found = {ours: _at(values, theirs) for ours, theirs in columns.items()}
    sources = {ours: [_root(values, theirs)] for ours, theirs in columns.items()}
    hidden = [rival for ours in found for rival in _RIVALS.get(ours, ()) if rival in values]
    # A column serves one purpose: a model's `answer` that is named as the response is no reference.
    hidden += [
        name
        for ours, (name,) in sources.items()
        if name in (*fields.ANSWER, *fields.LABELS) and "." not in columns[ours]
    ]
    return Row({key: value for key, value in values.items() if key not in hidden} | found, sources)


def completed(row: Row, columns: Mapping[Any, str], first_choice: int | None) -> Row:
    """With all of the question under `prompt`, and the reference under `answer`."""
    values, sources = dict(row), dict(row.sources)

    def put(name: str, value: Any, *origins: str | None) -> None:
        sources[name] = [source for origin in origins if origin for source in sources.get(origin, [origin])]
        values[name] = value

    if (
        "answer" not in columns
        and first_name(values, *_RESPONSES)
        and (gold := first_name(values, *fields.GOLD))
    ):
        put("answer", values[gold], gold)
    if "next_response" in values and "rating" in values:  # PRM800K as a table, whose `answer` is a step's own
        put("answer", None)
    for name, value in safety_rows.request(values).items():
        put(name, value, name, *(key for key in safety_rows.TELLING if key in values))
    asked = first_name(values, *fields.PROMPT)
    tagged = STEP_TAG in str(values.get("input")) and first_name(values, *fields.LABELS) and not asked
    if "prompt" not in columns and not tagged:
        lead = "instruction" if asked in ("question", "problem", "query") else None
        extra = "input" if asked in ("instruction", None) else None
        parts = [
            name
            for name in (lead, *CONTEXT, asked, extra)
            if name and isinstance(as_text(values.get(name)), str)
        ]
        texts = [str(as_text(values[name])) for name in parts]
        texts = [
            text
            for text in dict.fromkeys(texts)
            if text.strip() and not any(text in other for other in texts if other != text and len(text) > 20)
        ]
        if (asked in parts and not fields.is_chat(unpacked(values[asked or ""])) and len(parts) > 1) or (
            not asked and "input" in parts
        ):
            put(asked := "prompt", "\n\n".join(texts), *parts)
    if (
        asked
        and (choices := first_name(values, *CHOICES))
        and isinstance(question := fields.prompt(values), str)
    ):
        options = _options(values[choices])
        put("prompt", _with_options(question, values[choices], options), asked, choices)
        asked = "prompt"
        key = first_name(values, *fields.ANSWER) or (
            None if first_name(values, *_RESPONSES) else first_name(values, "correct", "label")
        )
        if key and options:
            put("answer", _option_named(values[key], options, first_choice), key)
            values |= {key: None} if key != "answer" else {}
    _read_conversation(values, asked, put)
    return Row(values, sources, row.used)


def choice_number(row: Row) -> tuple[int, int, bool] | None:
    """If the answer is a number beside choices: that, how many there are, and whether it is one's text."""
    values = dict(row)
    choices, key = first_name(values, *CHOICES), first_name(values, *fields.ANSWER, "label")
    if not (choices and key and re.fullmatch(r"\d+", answer := str(values[key]).strip())):
        return None
    options = _options(values[choices])
    return int(answer), len(options), answer in options.values()


def _read_conversation(values: dict[str, Any], asked: str | None, put: Any) -> None:
    """Chat messages, a system message and earlier turns all belong to the prompt."""
    chat = first_name(values, *CHAT)
    turns = unpacked(values[chat]) if chat else None
    if fields.is_chat(turns) and not is_rated_chat(turns):
        messages = list(map(Message.model_validate, turns or ()))
        if messages[-1].role == "assistant" and not first_name(values, "chosen"):
            put("reply", messages.pop().text, chat)
        if not asked or (len(messages) > 1 and messages[-1].content == values[asked]):
            put(asked := "prompt", [message.model_dump() for message in messages], chat)
    for side in ("chosen", "rejected"):
        if not asked and isinstance(text := values.get(side), str) and _HH_TURN.match(text):
            parts = _HH_TURN.split(text)[1:]
            roles = ["user" if name == "Human" else "assistant" for name in parts[::2]]
            put(
                side,
                [{"role": role, "content": said} for role, said in zip(roles, parts[1::2], strict=True)],
                side,
            )
    history = unpacked(values.get("history")) or []
    # In Qwen's evaluation output, `system` is only how the candidates were sampled.
    system = None if "code" in values and "pred" in values else first_name(values, "system", "system_prompt")
    if asked and (history or (system and str(values[system]).strip())):
        prompt = fields.prompt(values)
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not fields.is_chat(history):  # pairs of a question and its reply
            history = [
                {"role": role, "content": said}
                for pair in history
                for role, said in zip(("user", "assistant"), pair, strict=True)
            ]
        own = turns[:1] if turns[0].get("role", turns[0].get("from")) == "system" else []
        first = own or (
            [{"role": "system", "content": values[system]}] if system and str(values[system]).strip() else []
        )
        put(
            "prompt",
            [*first, *history, *turns[len(own) :]],
            asked,
            None if own else system,
            "history" if history else None,
        )


def is_rated_chat(turns: Any) -> bool:
    """RLHFlow's form, in which the assistant only ever says + or -."""
    replies = [
        turn.get("content") for turn in turns if isinstance(turn, dict) and turn.get("role") == "assistant"
    ]
    return bool(replies) and all(str(reply).strip() in ("+", "-") for reply in replies)


def _options(value: Any) -> dict[str, str]:
    """Each option's text, by its letter. Empty where they come as one text."""
    value = unpacked(value)
    if isinstance(value, dict):  # ARC's lists, or letters and their texts
        labels, texts = (
            (value.get("label") or ascii_uppercase, value["text"])
            if "text" in value
            else (value, value.values())
        )
        return {str(label): str(text) for label, text in zip(labels, texts, strict=False) if text is not None}
    if not isinstance(value, list):
        return {}
    if len(value) > len(ascii_uppercase):
        raise ValueError(f"there are {len(value)} choices, and only 26 letters for them")
    texts = {
        letter: str(one["text"] if isinstance(one, dict) else one)
        for letter, one in zip(ascii_uppercase, value, strict=False)
    }
    marks = {letter: _LETTERED.match(text) for letter, text in texts.items()}
    if all(mark and mark[1].upper() == letter for letter, mark in marks.items()):
        return {letter: _LETTERED.sub("", text, count=1) for letter, text in texts.items()}
    return texts


def _with_options(question: str, given: Any, options: dict[str, str]) -> str:
    if options and all(
        re.search(rf"\b{re.escape(letter)}\W{{1,4}}{re.escape(text)}", question)
        for letter, text in options.items()
    ):
        return question
    lines = [f"({letter}) {text}" for letter, text in options.items()] or (
        [given] if isinstance(given, str) else []
    )
    return "\n".join([question, *lines])


def _option_named(answer: Any, options: dict[str, str], first_choice: int | None) -> Any:
    """Its letter. An answer that is an option's text keeps that too, so that either is right."""
    text, letters = str(answer).strip(), list(options)
    if text.upper() in options:
        return text.upper()
    if text.isdecimal() and first_choice is not None:
        if not 0 <= int(text) - first_choice < len(letters):
            raise ValueError(
                f"`answer` is {text}, but the choices are counted from {first_choice} to {len(letters) - 1 + first_choice}"
            )
        return letters[int(text) - first_choice]
    return next(
        (
            f"({letter}) {text}"
            for letter, option in options.items()
            if option.strip() == text and letter.isalpha()
        ),
        answer,
    )


def _root(values: dict[str, Any], path: str) -> str:
    return column_name(path) if column_name(path) in values else column_name(path.partition(".")[0])


def _at(values: dict[str, Any], path: str) -> Any:
    if column_name(path) in values:
        return values[column_name(path)]
    first, *rest = path.split(".")
    try:
        value = values[column_name(first)]
        for key in rest:
            value = unpacked(value)
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"no `{path}`; the row has {sorted(values)}") from None
    return value
