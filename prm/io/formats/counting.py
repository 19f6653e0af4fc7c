"""Whether a file counts steps and choices from zero or from one. Its rows show it, or the user says."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prm.errors import InputError
from prm.io.formats import choices, fields
from prm.io.formats.row import Row, first_name, optional, unpacked

FIRST_ERROR = (
    "first_error", "first_error_step", "first_error_index", "first_wrong_step", "error_step", "error_index",
    "error_steps", "mistake_index", "mistake_step", "model_output_solution_first_error_step",
    "model_solution_first_error_step", "label", "value",
)  # fmt: skip
# Columns that only one benchmark has, and where it begins to count.
_KNOWN = {
    "mistake_index": 0,  # BIG-Bench Mistake
    "error_steps": 1,  # PRMBench
    "model_output_solution_first_error_step": 1,  # MR-GSM8K
    "model_solution_first_error_step": 1,  # MR-Ben
}
_LABEL = ("label", "value")  # these may mean other things
_SETTING = "data.count_from=0 or data.count_from=1"


def error_column(row: dict[str, Any]) -> str | None:
    """The column that holds a row's first error, even as null."""
    seen = dict(row)
    name = next((name for name in FIRST_ERROR if name in seen), None)
    if not first_name(seen, *fields.STEPS) or isinstance(
        fields.label_list(optional(seen, *fields.LABELS)), list
    ):
        return None
    is_verdict = name in _LABEL and not (
        fields.is_missing(seen[name]) or re.fullmatch(r"\s*-?[\d.]+\s*", str(seen[name]))
    )
    return None if is_verdict else name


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
    found, name, blank, minus_one = list[tuple[int, int]](), "", False, False
    for row in rows:
        with suppress(ValueError, TypeError):
            if column := error_column(seen := dict(row)):
                name = row.sources.get(column, [column])[0]
                if name in _KNOWN and (name != "error_steps" or "modified_process" in seen):
                    return _KNOWN[name]
                if (error := first_error(seen, column)) is not None:
                    found.append((error, len(unpacked(optional(seen, *fields.STEPS)))))
                blank |= seen[column] is None
                minus_one |= error is None and seen[column] is not None
    has_zero, has_last = any(error == 0 for error, _ in found), any(error == size for error, size in found)
    is_processbench = any("final_answer_correct" in row for row in rows)
    # In so many rows, a count from 0 would have shown a 0.
    signs, from_one = len(found) >= 4 and not has_zero, len(found) >= 50 and not (has_zero or is_processbench)
    if name in _LABEL and blank and (minus_one or not found):
        cause = (
            "is blank in some rows, which may mean no error, or no label. Remove those rows, or if blank "
            "means no error,"
        )
    elif (
        name in _LABEL
        and not is_processbench
        and (signs or not minus_one)
        and all(error <= 1 for error, _ in found)
    ):
        cause = (
            "is only 0 or 1, or 1 or -1. If it says whether a solution is correct, give "
            f"`columns={{'correct': '{name}'}}`. If it is the number of the first wrong step,"
        )
    elif has_zero and has_last:
        cause = "has both a step 0 and a step past the last. If 0 means no error, it counts from 1:"
    elif (
        has_zero or has_last or not found or (name in _LABEL and not from_one)
    ):  # ProcessBench's counts from 0
        return int(has_last)
    else:
        cause = "does not show whether steps count from 0 or from 1:"
    raise InputError(f"In {source}, `{name}` {cause} set {_SETTING}.")


def first_choice(rows: Sequence[Row], source: object) -> int | None:
    """The number that these rows' answers give to the first choice; None if they are no such numbers."""
    found: list[tuple[int, int, bool]] = []
    for row in rows:
        with suppress(ValueError, TypeError, LookupError):
            found += filter(None, [choices.numbered_answer(row)])
    is_mmlu = any("subject" in row for row in rows)  # which counts from 0
    if (
        not found
        or any(number > size for number, size, _ in found)
        or (not is_mmlu and all(one[2] for one in found))
    ):
        return None
    has_zero = any(number == 0 for number, _, _ in found)
    has_last = any(number == size for number, size, _ in found)
    if has_zero == has_last and (has_zero or not is_mmlu):
        raise InputError(
            f"In {source}, the answers do not show whether the choices are counted from 0 or from 1. Set "
            f"{_SETTING}."
        )
    return int(has_last)
