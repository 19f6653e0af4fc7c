"""Problems, and solutions without step labels, out of a row."""

import re
from typing import Any

from prm.data import fields, safety_rows
from prm.data.fields import Row, flag, listed, optional, required, unpacked
from prm.data.records import Problem, Solution

_POOL = ("responses", "candidates", "response", "code")
_CORRECT = ("correct", "is_correct")


def problem(row: Row, answered: bool = True) -> Problem:
    if row.get("harmful") is not None:
        known = {name: row.get(name) for name in ("harmful", "category", "labelled_by")}
        return Problem(prompt=fields.prompt(row), solution=safety_rows.demonstration(row), **known)
    answer, solution = fields.answer(row)
    answer = answer or (required(row, "answer") if answered else None)
    # A spreadsheet may write 901 as 901.0, and a test puzzle that lost its rank would be trained on.
    whole = re.fullmatch(r"(\d+)(?:[.,]0{1,2})?", str(row.get("rank")).strip())
    rank = int(whole[1]) if whole and answer == fields.PUZZLE_ANSWER else None
    return Problem(prompt=fields.prompt(row), answer=answer, solution=solution, rank=rank)


def has_solutions(row: Row) -> bool:
    return optional(row, *fields.STEPS, "response", "responses") is not None or bool(_pool(row))


def solutions(row: Row) -> list[Solution]:
    """One solution, or a pool of candidates."""
    common = {"prompt": fields.prompt(row), "answer": fields.answer(row)[0], "harmful": row.get("harmful")}
    if optional(row, *fields.STEPS) is not None:
        correct = flag(optional(row, *_CORRECT), "correct")
        steps = listed(row, *fields.STEPS)
        return [Solution(**common, steps=steps, answer_step=row.get("answer_step"), correct=correct)]
    pool = _pool(row) or [(required(row, "response", "responses"), optional(row, *_CORRECT))]
    return [
        Solution(**common, response="" if text is None else text, correct=flag(correct, "correct"))
        for text, correct in pool
    ]


def is_candidate(row: Row) -> bool:
    """Whether it has more than one plain response: a verdict, steps, or several responses."""
    several = any(isinstance(row.get(name), list) for name in _POOL)
    return several or optional(row, "responses", *_CORRECT, *fields.STEPS) is not None


def _pool(row: Row) -> list[tuple[Any, Any]]:
    for name in _POOL:
        # A response that is text may well look like a list.
        texts = row.get(name) if name == "response" else unpacked(row.get(name))
        if isinstance(texts, list) and texts:
            flags = unpacked(optional(row, *_CORRECT))
            if flags is None:  # Qwen's `score` holds verdicts; other tools' holds rewards
                scores = unpacked(row.get("score"))
                verdicts = isinstance(scores, list) and all(isinstance(score, bool) for score in scores)
                flags = scores if verdicts else [None] * len(texts)
            if not isinstance(flags, list) or len(flags) != len(texts):
                raise ValueError(f"`correct` must have one entry for each of the {len(texts)} responses")
            return list(zip(texts, flags, strict=True))
    # GSM8K's example solutions: one object for each model.
    models = [value for value in map(unpacked, row.values()) if isinstance(value, dict)]
    return [
        (model["solution"], model["is_correct"]) for model in models if {"solution", "is_correct"} <= {*model}
    ]
