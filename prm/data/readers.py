"""Rows as records: problems, labelled traces, and items to score."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from prm.data.files import Row, read_rows
from prm.data.records import Problem, Trace
from prm.errors import InputError, describe
from prm.scoring import Item

T = TypeVar("T")

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


def read_problems(source: str | Path) -> list[Problem]:
    """Ours (`prompt`, `answer`), MATH (`problem`, `answer`) or GSM8K (`question`, a worked `answer`)."""
    return _read(source, _problem)


def read_traces(source: str | Path) -> list[Trace]:
    """Ours, or TRL's stepwise form."""
    return _read(source, _trace)


def read_items(source: str | Path) -> list[Item]:
    return _read(source, _item)


def read_solutions(source: str | Path) -> list[tuple[Problem, Item]]:
    """Solutions to label: items that also have the problem's `answer`."""
    return _read(source, lambda row: (_problem(row), _item(row)))


def _read(source: str | Path, convert: Callable[[Row], T]) -> list[T]:
    records = []
    for place, row in read_rows(source):
        try:
            json.dumps(row, ensure_ascii=False, default=str).encode()
            records.append(convert({key.strip().lower(): value for key, value in row.items()}))
        except UnicodeEncodeError:
            raise InputError(f"{place}: the text holds half of a surrogate pair.") from None
        except ValidationError as error:
            raise InputError(f"{place}: {describe(error)}") from None
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
    return records


def _field(row: Row, *names: str) -> Any:
    for name in names:
        if row.get(name) is not None:
            return row[name]
    filled = sorted(key for key, value in row.items() if value is not None)
    raise ValueError(f"no {' or '.join(f'`{name}`' for name in names)}; the row has values for {filled}")


def _prompt(row: Row) -> Any:
    return _field(row, "prompt", "question", "problem")


def _answer(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("`answer` is not a finite number")
    # Exponent form would be read as a product with Euler's number.
    return format(Decimal(str(value)), "f") if type(value) in (int, float) else value


def _problem(row: Row) -> Problem:
    answer, solution = _answer(_field(row, "answer")), row.get("solution")
    if isinstance(answer, str) and "####" in answer:
        solution = _CALCULATOR_NOTE.sub("", answer)
        answer = answer.rpartition("####")[2].strip()
    return Problem(prompt=_prompt(row), answer=answer, solution=solution)


def _item(row: Row) -> Item:
    content = _field(row, "steps", "completions", "response")
    if row.get("response") is content:
        return Item(prompt=_prompt(row), response=content)
    return Item(prompt=_prompt(row), steps=content)


def _trace(row: Row) -> Trace:
    labels = _field(row, "labels")
    if not isinstance(labels, list):
        raise ValueError("`labels` must be a list with one entry for each step")
    values = [_label_value(label) for label in labels]
    soft = any(value not in (None, 0, 1) for value in values)
    return Trace.model_validate(
        {
            **(row if "format_version" in row else {}),  # another tool's `split` is not ours
            "prompt": _prompt(row),
            "completions": _field(row, "completions", "steps"),
            "answer": _answer(row.get("answer")),
            "labels": [None if value is None else value > 0 for value in values],
            "values": row.get("values") or (values if soft else None),
        }
    )


def _label_value(label: Any) -> float | None:
    if label is None:
        return None
    if label in ("+", "-"):
        return float(label == "+")
    if isinstance(label, int | float) and 0 <= label <= 1:
        return float(label)
    raise ValueError(f'the label {label!r} is not true, false, null, "+", "-" or a number from 0 to 1')
