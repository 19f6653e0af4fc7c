"""Problems, and solutions without step labels, out of a row."""

import re
from typing import Any

from prm.io.formats import fields, runs, safety_rows
from prm.io.formats.fields import flag
from prm.io.formats.row import RUN, as_text, first_name, listed, optional, required, unpacked
from prm.records import Problem, Trace
from prm.text.messages import Message, uses_tools

_POOL = ("responses", "candidates", "response", "code", "outputs", "generations", "samples", "solutions")
_TEXT = ("response", "text", "completion", "output", "solution", "content", "generation")


def problem(row: dict[str, Any]) -> Problem:
    if RUN in row:
        return runs.problem(row)
    if first_name(row, "harmful"):
        known = {name: row.get(name) for name in ("harmful", "category", "labelled_by", "prefill")}
        return Problem(prompt=fields.prompt(row), solution=safety_rows.demonstration(row), **known)
    answer = fields.reference(row)
    # A spreadsheet may write 901 as 901.0, and a test puzzle that lost its rank would be trained on.
    whole = answer == fields.PUZZLE_ANSWER and re.fullmatch(
        r"(\d+)(?:[.,]0{1,2})?", str(row.get("rank")).strip()
    )
    solution = fields.worked_solution(row) or reply(row)
    return Problem(
        prompt=fields.prompt(row), answer=answer, solution=solution, rank=int(whole[1]) if whole else None
    )


def reply(row: dict[str, Any]) -> Any:
    """The assistant's text in a row for fine-tuning: a chat's last message, Alpaca's or TRL's."""
    value = optional(row, "reply", "output", "completion")
    if fields.is_chat(turns := unpacked(value)):
        messages = list(map(Message.model_validate, turns))
        if any(one.role == "tool" for one in messages):
            raise ValueError("the reply holds a tool's output. Give an agent's whole run as `messages`")
        return "\n\n".join(one.text for one in messages)
    return as_text(value)


def has_solutions(row: dict[str, Any]) -> bool:
    judged = first_name(row, "reply", "output", "completion") and first_name(
        row, *fields.CORRECT, *fields.LABELS
    )
    return bool(
        first_name(row, *fields.STEPS, "response", "responses", RUN)
        or pool(dict(row))
        or (judged and not first_name(row, "harmful"))
    )


def solutions(row: dict[str, Any]) -> list[Trace]:
    """One solution, or a pool of candidates."""
    if RUN in row:
        return [runs.trace(row)]
    common = {"prompt": fields.prompt(row), "answer": fields.reference(row), "harmful": row.get("harmful")}
    if found := pool(row):
        return [
            Trace(**common, **_written(text), correct=flag(correct, "correct")) for text, correct in found
        ]
    # A number under `label` may be a first error.
    label = dict.get(row, "label")
    is_verdict = not isinstance(fields.label_list(label), list) and not (
        first_name(row, *fields.STEPS) and re.fullmatch(r"-?[\d.]+|(?i:n/a|nan)", str(label))
    )
    correct = flag(optional(row, *fields.CORRECT, *["label"] * (is_verdict and _is_flag(label))), "correct")
    if first_name(row, *fields.STEPS):
        written: dict[str, Any] = {"segments": list(map(as_text, listed(row, *fields.STEPS)))}
        if "outcome" in row:  # our search writes the whole text too
            written["response"] = row.get("response")
        written |= {"answer_step": row.get("answer_step"), "correct": correct}
        trace = Trace(**common, **written)
        return [Trace(**common, **written | runs.own_outcome(row)) if trace.is_run else trace]
    if str(dict.get(row, "responses")).startswith("['"):  # as NumPy prints a list
        listed(row, "responses")
    text = None if first_name(row, "response", "responses") else reply(row)
    return [
        Trace(
            **common,
            response=as_text(required(row, "response", "responses") if text is None else text),
            correct=correct,
        )
    ]


def is_candidate(row: dict[str, Any]) -> bool:
    """Whether it has more than one plain response: a verdict, steps, or several responses."""
    return bool(pool(dict(row)) or first_name(row, "responses", *fields.CORRECT, *fields.STEPS))


def pool(row: dict[str, Any]) -> list[tuple[Any, Any]]:
    """A row's candidates, each with its verdict if it has one."""
    seen = dict(row)
    verdicts = first_name(seen, *fields.CORRECT, *fields.LABELS)
    names = [*_POOL, *["answers"] * bool(verdicts)]
    if steps := first_name(seen, *fields.STEPS):
        items = unpacked(seen[steps])
        nested = (
            isinstance(items, list)
            and bool(items)
            and all(isinstance(item, list | dict) for item in items)
            and not fields.is_chat(items)
        )
        several = (
            isinstance(fields.label_list(optional(seen, *fields.CORRECT)), list)
            or "agg_scores" in seen
            or ("pred" in seen and "scores" in seen)
        )
        names = [steps] if nested or (steps == "completions" and several) else []
    for name in names:
        # A response that is text may well look like a list.
        is_list = name != "response" or isinstance(fields.label_list(optional(seen, *fields.CORRECT)), list)
        if isinstance(items := unpacked(seen.get(name)) if is_list else seen.get(name), list) and items:
            if fields.is_chat(items) and name == "response":
                return [(unpacked(row[name]), optional(row, *fields.CORRECT))]
            row.get(name)
            return list(map(_candidate, items, _verdicts(row, verdicts, len(items))))
    # GSM8K's example solutions: one object for each model.
    models = [
        name
        for name, value in seen.items()
        if isinstance(one := unpacked(value), dict) and {"solution", "is_correct"} <= {*one}
    ]
    return [_candidate(unpacked(row[name]), None) for name in models]


def _verdicts(row: dict[str, Any], name: str | None, count: int) -> list[Any]:
    if name is None:  # Qwen's `score` holds verdicts; other tools' holds rewards
        scores = unpacked(dict.get(row, "score"))
        if not (isinstance(scores, list) and all(isinstance(score, bool) for score in scores)):
            return [None] * count
    flags = fields.label_list(row[name or "score"])
    if not isinstance(flags, list) or len(flags) != count:
        raise ValueError(f"`{name or 'score'}` must have one entry for each of the {count} responses")
    return flags


def _candidate(item: Any, correct: Any) -> tuple[Any, Any]:
    if not isinstance(item, dict):
        return item, correct
    if not (name := next((name for name in (*fields.STEPS, *_TEXT) if name in item), None)):
        raise ValueError(f"a candidate has {sorted(item)}, but no `response` or `steps`")
    own = optional(item, *fields.CORRECT, "label")
    if name in fields.STEPS and not first_name(item, *fields.CORRECT) and not isinstance(own, bool | None):
        raise ValueError(
            "a `label` beside a candidate's `steps` may be a verdict or the number of a wrong step. If it "
            "says whether the candidate is right, rename it `correct`"
        )
    return item[name], correct if own is None else own


def _written(text: Any) -> dict[str, Any]:
    is_chat = fields.is_chat(text) and all(isinstance(part, dict) for part in text)
    if is_chat and not uses_tools(list(map(Message.model_validate, text))):
        return {"response": reply({"reply": text})}
    if isinstance(text, list):
        return {"segments": list(map(as_text, text))}
    return {"response": "" if text is None else as_text(text)}


def _is_flag(value: Any) -> bool:
    try:
        return flag(value, "label") is not None
    except ValueError:
        return False
