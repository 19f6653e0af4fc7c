"""Whether a file counts steps, and choices, from zero or from one. Its rows must show it, or the user say it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prm.data import columns, fields
from prm.data.row import Row, first_name, unpacked
from prm.errors import InputError

FIRST_ERROR = (
    "first_error", "first_error_step", "first_error_index", "first_wrong_step", "error_step", "error_index",
    "error_steps", "mistake_index", "mistake_step", "model_output_solution_first_error_step",
    "model_solution_first_error_step", "label", "value",
)  # fmt: skip
# Columns that only one benchmark has, and where it begins to count.
_KNOWN = {
    "mistake_index": 0,  # BIG-Bench Mistake
    "final_answer_correct": 0,  # ProcessBench
    "modified_process": 1,  # PRMBench
    "model_output_solution_first_error_step": 1,  # MR-GSM8K
    "model_solution_first_error_step": 1,  # MR-Ben
}
_SETTING = "data.count_from=0 or data.count_from=1"


def error_column(row: dict[str, Any]) -> str | None:
    """The column that holds a row's first error, even as null."""
    values = dict(row)
    name = next((name for name in FIRST_ERROR if name in values), None)
    if not first_name(values, *fields.STEPS) or isinstance(
        fields.label_list(values.get(first_name(values, *fields.LABELS) or "")), list
    ):
        return None
    if name in ("label", "value") and not (
        fields.is_missing(values[name]) or re.fullmatch(r"-?[\d.]+", str(values[name]).strip())
    ):
        return None  # a verdict
    return name


def first_error(row: dict[str, Any], name: str) -> int | None:
    """As the file counts it."""
    value = unpacked(row[name])
    value = min(value, default=None) if isinstance(value, list) else value
    if fields.is_missing(value) or str(value).strip().lower() in ("", "none"):
        return None
    if (
        not (number := re.fullmatch(r"(?i:step )?(-?\d+)(?:[.,]0+)?", str(value).strip()))
        or int(number[1]) < -1
    ):
        raise ValueError(f"`{name}` is {value!r}, but must be the number of a step, or -1 or null for none")
    return None if int(number[1]) == -1 else int(number[1])


def first_step(rows: Sequence[Row], source: object) -> int:
    """The number that these rows give to a trace's first step."""
    found, name, sound = list[tuple[int, int]](), "", False
    for row in rows:
        with suppress(ValueError, TypeError):
            if column := error_column(values := dict(row)):
                name = row.sources.get(column, [column])[0]
                if known := [
                    _KNOWN[key]
                    for key in (name, *values)
                    if key in _KNOWN and (key != "final_answer_correct" or name == "label")
                ]:
                    return known[0]
                error, size = (
                    first_error(values, column),
                    len(unpacked(values[first_name(values, *fields.STEPS) or ""])),
                )
                found, sound = found + ([] if error is None else [(error, size)]), sound or error is None
    has_zero, has_last = any(error == 0 for error, _ in found), any(error == size for error, size in found)
    is_label = name in ("label", "value")
    if is_label and found and not sound and all(error <= 1 for error, _ in found):
        raise InputError(
            f"In {source}, `{name}` is only ever 0 or 1, so it may be a verdict on the whole solution or the "
            f"number of its first wrong step. For a verdict give --column correct={name}; else set {_SETTING}."
        )
    if has_zero != has_last or not found:
        return int(has_last)
    if is_label and not has_zero:  # as in ProcessBench
        return 0
    cause = (
        "has both a step 0 and a step past the last"
        if has_zero
        else "does not show whether steps count from 0 or 1"
    )
    raise InputError(f"In {source}, `{name}` {cause}. Set {_SETTING}. Counted from 1, a 0 means no error.")


def first_choice(rows: Sequence[Row], source: object) -> int | None:
    """The number that these rows' answers give to the first choice; None if the answers are no such numbers."""
    found = []
    for row in rows:
        with suppress(ValueError, TypeError, LookupError):
            found.append(columns.choice_number(row))
    numbers = [one for one in found if one]
    if all(is_text for _, _, is_text in numbers) or any(number > size for number, size, _ in numbers):
        return None
    has_zero, has_last = (
        any(number == 0 for number, _, _ in numbers),
        any(number == size for number, size, _ in numbers),
    )
    if has_zero == has_last and (has_zero or not any("subject" in row for row in rows)):  # MMLU counts from 0
        raise InputError(
            f"In {source}, the answers do not show whether choices count from 0 or 1. Set {_SETTING}."
        )
    return int(has_last)
