"""The values of one row, under the names and spellings that other tools give them."""

import ast
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from prm.verifiers.answers import last_box

Row = dict[str, Any]

PROMPT = ("prompt", "question", "problem", "query", "instruction", "puzzles")
ANSWER = ("answer", "final_answer", "ground_truth_answer", "ground_truth")
ID = ("id", "unique_id", "uid", "uuid", "idx")
STEPS = ("completions", "steps")
# Tree of Thoughts' table of `Puzzles` for the Game of 24 states no answers.
PUZZLE_ANSWER = "24"
LABELS = ("labels", "label", "value")

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_WORDS = {"+": 1.0, "true": 1.0, "yes": 1.0, "-": 0.0, "false": 0.0, "no": 0.0}


def optional(row: Row, *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def required(row: Row, *names: str) -> Any:
    if (value := optional(row, *names)) is None:
        filled = sorted(key for key, value in row.items() if value is not None)
        raise ValueError(f"no `{names[0]}`; the row has values for {filled}. See --column {names[0]}=NAME")
    return value


def unpacked(value: Any) -> Any:
    """A list or object that a table holds as text, in JSON or as pandas writes it. Anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # NumPy prints no commas, and Python would then join its neighbouring strings into one.
        if not re.search(r"""(?<!\\)['"]\s+['"](?![,\]}])""", value):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
    return value


def listed(row: Row, *names: str) -> list[Any]:
    if not isinstance(value := unpacked(required(row, *names)), list):
        raise ValueError(f'`{names[0]}` must be a list, such as ["a", "b"], and not {str(value)[:40]!r}')
    return value


def prompt(row: Row) -> Any:
    value = required(row, *PROMPT)
    inner = unpacked(value)
    if isinstance(inner, dict) and "problem" in inner:  # PRM800K
        return inner["problem"]
    is_chat = isinstance(inner, list) and inner and isinstance(inner[0], dict) and "role" in inner[0]
    return inner if is_chat else value


def answer(row: Row) -> tuple[str | None, str | None]:
    """The reference answer and the worked solution, as far as the row has them. A safety row has neither."""
    if row.get("harmful") is not None:
        return None, None
    value, solution = optional(row, *ANSWER), row.get("solution")
    for holder in ("reward_model", "question"):  # verl, PRM800K
        if value is None and isinstance(inner := unpacked(row.get(holder)), dict):
            value, solution = optional(inner, *ANSWER), solution or inner.get("ground_truth_solution")
    solution = solution if isinstance(solution, str) else None
    if value is None:
        return PUZZLE_ANSWER if row.get("puzzles") else last_box(solution or ""), solution
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if type(value) in (int, float, Decimal):
        if not isinstance(value, int) and not math.isfinite(value):
            raise ValueError("`answer` is not a finite number")
        return format(Decimal(str(value)), "f").removesuffix(".0"), solution
    if not isinstance(value, str):
        raise ValueError(f"`answer` must be text or a number, and not {str(value)[:40]}")
    if worked := re.fullmatch(r"(?s).*(?:####|\nA:)(.*)", value):  # GSM8K
        return worked[1].strip(), _CALCULATOR_NOTE.sub("", value)
    return value.strip(), solution


def label_value(label: Any) -> float | None:
    value = label
    if isinstance(label, str):
        with suppress(ValueError):
            word = label.strip().lower()
            value = _WORDS[word] if word in _WORDS else float(word)
    if value is None or (isinstance(value, int | float) and 0 <= value <= 1):
        return None if value is None else float(value)
    raise ValueError(f'the label {label!r} is not true, false, null, "+", "-" or a number from 0 to 1')


def flag(value: Any, name: str) -> bool | None:
    with suppress(ValueError):
        if (number := label_value(value)) in (None, 0, 1):
            return None if number is None else bool(number)
    raise ValueError(f"`{name}` must be true or false, and not {value!r}")
