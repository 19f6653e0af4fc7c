"""Agents' runs out of a row: its messages, and an outcome, a first mistake or a label for each turn."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from prm.io.formats import counting, fields
from prm.io.formats.conversations import is_rated_chat
from prm.io.formats.row import RUN, Row, first_name, optional, unpacked
from prm.records import Problem, Trace, as_run, is_step, labels_up_to
from prm.text.messages import ROLES, TOOLS, Message, as_messages, uses_tools, with_tools

log = logging.getLogger(__name__)

COLUMNS = ("messages", "conversations", "traj", "trajectory", "history")
# `correct` may be said of a chat's last reply, but these only of a whole run.
_OF_RUNS = ("success", "resolved", "final_label", "reward")
OUTCOME = (*fields.CORRECT, *_OF_RUNS)
_PASS_OR_FAIL = ("true", "false", "0", "1", "0.0", "1.0")
_MISTAKE = "mistake_step"  # Who&When's, which counts every message from 0
_FIRST_ERROR = [name for name in counting.FIRST_ERROR if name not in fields.LABELS]
_LABELS = ("step_labels", "labels")
# In Who&When, this one runs code. Every other speaker is an agent, whatever its role.
_TERMINAL = "Computer_terminal"


def find(row: dict[str, Any], of_runs: bool = False) -> tuple[str, list[Message]] | None:
    """The column and the messages, if the row is a run. With `of_runs`, any conversation is one."""
    row = dict(row)
    column = _column(row)
    # Under `steps`, a log may only count them.
    has_steps = isinstance(unpacked(optional(row, *fields.STEPS)), list)
    if column is None or has_steps or first_name(row, "responses", "chosen", "harmful"):
        return None
    if is_rated_chat(given := unpacked(row[column])):
        return None
    if column == "history":  # in other files, only the turns before a prompt
        return (column, _team(given)) if _MISTAKE in row else None
    messages = list(map(Message.model_validate, given))
    # A `response` follows the messages, unless it only repeats a run's closing words.
    closing = [one.content for one in messages if is_step(one)][-1:] if uses_tools(messages) else []
    if row.get("response") not in (None, *closing):
        return None
    turns, labels = sum(map(is_step, messages)), fields.label_list(optional(row, *_LABELS))
    # A list of labels may also be for the steps of the last reply.
    told = is_labelled(row) and (not isinstance(labels, list) or (turns > 1 and _fits(labels, messages)))
    told |= turns > 1 and str(optional(row, *_OF_RUNS)).strip().lower() in _PASS_OR_FAIL
    tools = uses_tools(messages) or isinstance(unpacked(row.get("tools")), list)
    return (column, messages) if turns and (of_runs or told or tools or column.startswith("traj")) else None


def _column(row: dict[str, Any]) -> str | None:
    return next((name for name in COLUMNS if fields.is_chat(unpacked(dict.get(row, name)))), None)


def _own_labels(row: dict[str, Any]) -> list[Any]:
    """What each message itself has under `label`."""
    return [one.get("label") for one in unpacked(row[_column(row) or ""])]


def tells_of_runs(row: Row, whole_chats: bool) -> bool:
    """Then a conversation beside it is a run too, in which the agent may just have called no tool."""
    with suppress(ValueError, TypeError, LookupError):
        found = find(row, whole_chats)
        return bool(found and (sum(map(is_step, found[1])) > 1 or find(row)))
    return False


def as_steps(row: Row) -> Row:
    """For finding out whether a file counts its turns from 0 or from 1."""
    with suppress(ValueError, TypeError, LookupError):
        if found := find(row):
            return row.but(steps=[one.text for one in found[1] if is_step(one)])
    return row


def is_labelled(row: dict[str, Any]) -> bool:
    seen = dict(row)
    own = any(label is not None for label in _own_labels(seen))
    return bool(first_name(seen, *_LABELS) or seen.keys() & _FIRST_ERROR or own)


def bare(row: dict[str, Any], **known: Any) -> Trace:
    """Only its messages."""
    prompt, segments = _parts(row)
    return Trace(prompt=prompt, segments=segments, **known)


def trace(row: dict[str, Any], **known: Any) -> Trace:
    """With any outcome."""
    return bare(row, answer=fields.reference(row), **_outcome(row), **known)


def labelled(row: dict[str, Any], neutral: float | None, first_step: Callable[[], int]) -> Trace:
    """`neutral` is the label that a rating of 0 gets."""
    values = _values(row, row[RUN], neutral, first_step)
    soft = any(value not in (None, 0, 1) for value in values)
    labels = [None if value is None else value >= 0.5 for value in values]
    return trace(row, labels=labels, values=values if soft else None)


def own_outcome(row: dict[str, Any]) -> dict[str, Any]:
    """Of a run that `prm convert` or `prm search` wrote. There, `reward` is a PRM's."""
    ended = {"correct": True} | dict.fromkeys(("wrong", "undecided", "cut_off"), False)
    correct = ended.get(str(row.get("outcome")))
    return {"credit": row.get("credit")} | ({} if correct is None else {"correct": correct})


def problem(row: dict[str, Any]) -> Problem:
    """Its task, with its turns as the worked solution."""
    prompt, segments = _parts(row)
    return Problem(prompt=prompt, turns=segments, answer=fields.reference(row))


def has_failed(row: dict[str, Any]) -> bool:
    return _outcome(row).get("correct") is False


def _parts(row: dict[str, Any]) -> tuple[Any, list[Any]]:
    opening, segments = as_run(row[RUN])
    for role in {one.role for one in row[RUN]} - {*ROLES, TOOLS}:
        _warn_of_role(role)
    # A column may hold the task, where the messages begin with the first turn.
    if not any(one.role == "user" for one in opening) and first_name(row, *fields.PROMPT):
        opening = [*opening, *as_messages(Problem(prompt=fields.prompt(row)).prompt)]
    if system := optional(row, "system") if not (opening and opening[0].role == "system") else None:
        opening = [Message(role="system", content=system), *opening]
    return with_tools(opening, unpacked(row.get("tools"))) or "", segments


@cache
def _warn_of_role(role: str) -> None:
    log.warning(
        "Messages of the role %r are read, but not scored. To score an agent's messages, give them the "
        "role `assistant`.",
        role,
    )


def _team(history: list[Any]) -> list[Message]:
    def message(one: dict[str, Any]) -> Message:
        name = one.get("name") or one["role"]
        if name in ("human", _TERMINAL):
            return Message(role="user" if name == "human" else "tool", content=one["content"])
        return Message(role="assistant", name=name, content=one["content"])

    return list(map(message, history))


def _outcome(row: dict[str, Any]) -> dict[str, Any]:
    if (name := first_name(row, *OUTCOME) or "label" * fields.is_boolean(dict.get(row, "label"))) == "":
        return {}
    value = 0 if name == "final_label" and str(row[name]).startswith("-1") else row[name]
    try:
        credit = fields.label_value(value)
    except ValueError:
        raise ValueError(
            f"`{name}` is {value!r}, but a run's outcome is true, false or a number from 0 to 1. "
            "Name another column with `columns={'correct': NAME}`"
        ) from None
    return {} if credit is None else {"correct": credit == 1, "credit": credit if 0 < credit < 1 else None}


def _fits(labels: Any, messages: Sequence[Message]) -> bool:
    return isinstance(labels, list) and len(labels) in (len(messages), sum(map(is_step, messages)))


def _values(
    row: dict[str, Any], messages: Sequence[Message], neutral: float | None, first_step: Callable[[], int]
) -> Sequence[float | None]:
    """From 0 to 1, for each turn."""
    places = [place for place, one in enumerate(messages) if is_step(one)]

    def turn(index: Any, name: str) -> int:
        if not str(index).strip().isdecimal() or int(index) not in places:
            raise ValueError(
                f"`{name}` names message {index}, but the assistant's messages are {places}, counting from 0"
            )
        return places.index(int(index))

    if name := first_name(row, *_LABELS):
        labels = fields.label_list(row[name])
    elif name := next((name for name in _FIRST_ERROR if name in row), None):
        error = counting.first_error(row, name)
        if error is not None:
            # A tool's output is blamed on the turn that called the tool.
            while name == _MISTAKE and 0 < error < len(messages) and messages[error].role == "tool":
                error -= 1
            error = turn(error, name) if name == _MISTAKE else error - first_step()
        if error is not None and error >= len(places):
            raise ValueError(f"`{name}` is {row[name]}, but the run has only {len(places)} turns")
        return labels_up_to(None if error is None or error < 0 else error, len(places))
    else:
        name, labels = "label", _own_labels(row)
    if isinstance(labels, dict):
        rated = {turn(index, name): _rating(one, neutral) for index, one in labels.items() if one is not None}
        return [rated.get(number) for number in range(len(places))]
    if not _fits(labels, messages):
        raise ValueError(f"`{name}` must have an entry for each of the assistant's {len(places)} messages")
    if len(labels) > len(places):
        rated = {turn(index, name): one for index, one in enumerate(labels) if one is not None}
        labels = [rated.get(number) for number in range(len(places))]
    return list(map(fields.label_value, labels))


def _rating(rating: Any, neutral: float | None) -> float | None:
    ratings = {"1": 1.0, "0": neutral, "-1": 0.0, "true": 1.0, "false": 0.0}
    if (word := str(rating).strip().lower().removesuffix(".0")) not in ratings:
        raise ValueError(f"the rating {rating!r} is not 1, 0 or -1")
    return ratings[word]
