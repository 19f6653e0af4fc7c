"""The values of one row, under the names and spellings that other tools give them."""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from prm.answers.finding import last_box
from prm.answers.reading import read
from prm.io.formats.row import as_text, first_name, optional, required, unpacked

PROMPT = ("prompt", "modified_question", "question", "problem", "query", "instruction", "puzzles")
# Beside one of these, a solution's `answer` is the model's own.
GOLD = (
    "ground_truth_answer", "ground_truth", "target", "gold", "gold_answer", "gt_answer", "correct_answer",
    "reference_answer", "expected_answer", "answerkey", "answer_key",
)  # fmt: skip
ANSWER = ("answer", "final_answer", *GOLD, "gt")
ID = ("id", "unique_id", "uid", "uuid", "idx")
STEPS = ("completions", "steps", "modified_process", "model_output_steps", "model_solution_steps")
RESPONSES = (*STEPS, "response", "responses", "outputs", "candidates", "generations", "samples")
STEP_TAG = "ки"
LABELS = ("labels", "step_labels", "label", "value")
CORRECT = (
    "correct",
    "is_correct",
    "is_corrects",
    "correctness",
    "correctness_math_verify",
    "final_answer_correct",
)
# Tree of Thoughts' table of `Puzzles` for the Game of 24 states no answers.
PUZZLE_ANSWER = "24"

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_WORKED = re.compile(r"(?:(?<!#)####|\nA:)([^\n#]*)\Z")
# What pandas and spreadsheets write where a value is missing.
_MISSING = re.compile(
    r"(?i:nan|n/a|n\.a\.|null|<na>)|NA|#(?:N/A|NV|VALUE!|WERT!|DIV/0!|REF!|NAME\?|NUM!|NULL!)|#{3,}"
)
_AS_DATE = re.compile(r"\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)")
_WORDS = dict.fromkeys(["+", "true", "yes", "correct", "right", "wahr", "vrai"], 1.0)
_WORDS |= dict.fromkeys(["-", "false", "no", "incorrect", "wrong", "falsch", "faux"], 0.0)


def prompt(row: dict[str, Any]) -> Any:
    value = required(row, *PROMPT)
    inner = unpacked(value)
    if isinstance(inner, dict) and "problem" in inner:  # PRM800K
        return inner["problem"]
    return inner if is_chat(inner) else as_text(value)


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool({"role", "from"} & {*value[0]})
    )


def reference(row: dict[str, Any]) -> str | None:
    """The answer that is right. A safety row has none."""
    return _answer(row)[0]


def worked_solution(row: dict[str, Any]) -> str | None:
    return _answer(row)[1] or _solution(row)


def is_missing(value: Any) -> bool:
    return value is None or bool(_MISSING.fullmatch(str(value).strip()))


def label_value(label: Any) -> float | None:
    value = label
    if isinstance(label, str):
        with suppress(ValueError):
            word = label.strip().lower()
            value = None if word in ("none", "null") else _WORDS[word] if word in _WORDS else float(word)
    if value is None or (isinstance(value, int | float) and 0 <= value <= 1):
        return None if value is None else float(value)
    raise ValueError(f'the label {label!r} is not true, false, null, "+", "-" or a number from 0 to 1')


def label_list(value: Any) -> Any:
    """A cell such as [TRUE, FALSE], [+, -] or [1 0] as a list. Anything else as it is."""
    if isinstance(value, str) and (inside := re.fullmatch(r"\s*\[([-+\w.,;\s]*)\]\s*", value)):
        return re.findall(r"[^,;\s]+", inside[1])
    return unpacked(value)


def is_boolean(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "false")


def flag(value: Any, name: str) -> bool | None:
    with suppress(ValueError):
        if (number := label_value(value)) in (None, 0, 1):
            return None if number is None else bool(number)
    raise ValueError(f"`{name}` must be true or false, and not {value!r}")


def _answer(row: dict[str, Any]) -> tuple[str | None, str | None]:
    """The reference, and any worked solution that came in the same cell."""
    if first_name(row, "harmful"):
        return None, None
    value = optional(row, *ANSWER)
    for holder in ("reward_model", "question"):  # verl, PRM800K
        if value is None and isinstance(inner := unpacked(dict.get(row, holder)), dict):
            value = optional(unpacked(row[holder]), *ANSWER)
            if isinstance(value, str) and isinstance(solution := inner.get("ground_truth_solution"), str):
                return value.strip(), solution
    if value is None:
        if first_name(row, "puzzles"):
            return PUZZLE_ANSWER, None
        return last_box(_solution(row) or "") if "\\" in (_solution(dict(row)) or "") else None, None
    value = _only_item(value)
    if type(value) in (int, float, Decimal):
        if not isinstance(value, int) and not math.isfinite(value):
            raise ValueError("`answer` is not a finite number")
        return format(Decimal(str(value)), "f").removesuffix(".0"), None
    if not isinstance(value, str | bool):
        raise ValueError(f"`answer` must be text or a number, and not {str(value)[:40]}")
    if is_missing(text := str(value)):
        raise ValueError(f"`answer` is {text!r}, which stands for a missing value")
    if _AS_DATE.fullmatch(text):
        raise ValueError(
            f"`answer` is {text!r}, which looks like a fraction that a spreadsheet turned into a date. "
            "Write the fraction again"
        )
    worked = _WORKED.search(text.rstrip())  # GSM8K
    if worked and (read(worked[1]).is_math or worked[1].strip().lower() in ("yes", "no", "true", "false")):
        return worked[1].strip(), _CALCULATOR_NOTE.sub("", text)
    return text if "\n" in text.strip() else text.strip(), None


def _solution(row: dict[str, Any]) -> str | None:
    solution = _only_item(optional(row, "solution", "ground_truth_solution", "rationale"))
    return solution if isinstance(solution, str) else None


def _only_item(value: Any) -> Any:
    items = unpacked(value) if isinstance(value, str) and re.match(r"""\[["']""", value) else value
    return items[0] if isinstance(items, list) and len(items) == 1 else value
