"""Labelled traces out of a row, in each tool's format. Some formats hold many traces in one row."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from prm.io.formats import counting, fields, runs, unlabelled
from prm.io.formats.conversations import CHAT, is_rated_chat
from prm.io.formats.fields import STEP_TAG, label_value
from prm.io.formats.row import RUN, as_text, first_name, listed, optional, required, unpacked
from prm.records import Trace, is_step, labels_up_to
from prm.text.messages import Message
from prm.text.steps import split_steps, trimmed

log = logging.getLogger(__name__)

Row = dict[str, Any]

_FIRST_STEP = re.compile(r"Step 1\b(?![,'])")
_TEXT = ("response", "reply", "output", "completion", "solution")

# Steps, each with its label from 0 to 1.
_Path = list[tuple[str, float | None]]


def trace_format(row: Row) -> str | None:
    row = dict(row)
    if RUN in row:
        return "run" if runs.is_labelled(row) else None
    labels = fields.label_list(optional(row, *fields.LABELS))
    if isinstance(labels, dict) and "steps" in labels:
        return "PRM800K"
    if "next_response" in row and "rating" in row:
        return "PRM800K table"
    if first_name(row, "reasoning_steps"):
        return "OmegaPRM"
    if labels is not None and not first_name(row, *fields.STEPS):
        if first_name(row, "process"):
            return "OpenR"
        if STEP_TAG in str(row.get("input")) and not first_name(row, *fields.PROMPT):
            return "OpenRLHF" if isinstance(labels, list) else "Math-Shepherd"
    if unlabelled.pool(row):
        return None
    if counting.error_column(row):
        return "first error"
    if labels is None:
        turns = unpacked(optional(row, *CHAT))
        return "RLHFlow" if isinstance(turns, list) and is_rated_chat(turns) else None
    several = isinstance(labels, list) or first_name(row, "labels", "step_labels")
    return "stepwise" if several and first_name(row, *fields.STEPS, *_TEXT) else None


def traces(row: Row, neutral: float | None, first_step: Callable[[], int]) -> list[Trace]:
    """`neutral` is the label that PRM800K's rating 0 gets. `first_step` gives a first step's number."""
    name, ratings = trace_format(row), {1: 1.0, 0: neutral, -1: 0.0, None: None}
    if RUN in row:
        if not name:
            raise ValueError("the run has no `step_labels`, `labels` or `mistake_step`")
        return [runs.labelled(row, neutral, first_step)]
    if name == "PRM800K":
        return [_trace(row, fields.prompt(row), path, name) for path in _prm800k(row, ratings)]
    if name == "PRM800K table":
        return [_trace(row, fields.prompt(row), path, "PRM800K") for path in _rated_step(row, ratings)]
    if name == "OmegaPRM":
        return [_trace(row, fields.prompt(row), path, name, rolled_out=True) for path in _omega(row)]
    return [_first_error(row, first_step()) if name == "first error" else _ONE_A_ROW[name or "stepwise"](row)]


def _trace(
    row: Row, prompt: Any, path: _Path, source: str | None, rolled_out: bool = False, **more: Any
) -> Trace:
    """One success among rollouts proves a step sound. Any other soft label is a probability."""
    values = [value for step, value in path if not _is_context(step)]
    return Trace.model_validate(
        {
            "prompt": prompt,
            "completions": [as_text(step) for step, _ in path],
            "labels": [
                None if value is None else value > 0 if rolled_out else value >= 0.5 for value in values
            ],
            "values": values if any(value not in (None, 0, 1) for value in values) else None,
            "answer": fields.reference(row),
            "harmful": row.get("harmful"),
            "labelled_by": source,
            **more,
        }
    )


def _paired(segments: Sequence[Any], labels: Sequence[Any]) -> _Path:
    if (steps := _count_steps(segments)) != len(labels):
        raise ValueError(f"{steps} steps but {len(labels)} labels. Give one label for each step")
    values = map(label_value, labels)
    return [(one, None if _is_context(one) else next(values)) for one in segments]


def _count_steps(segments: Sequence[Any]) -> int:
    return sum(not _is_context(one) for one in segments)


def _is_context(segment: Any) -> bool:
    return isinstance(segment, dict) and not is_step(Message.model_validate(segment))


def _stepwise(row: Row) -> Trace:
    # Another tool's `split` is not ours.
    ours = ["format_version", "rollouts", "credit", "split", "labelled_by"] * ("format_version" in row)
    more = {key: unpacked(row[key]) for key in ("values", "answer_step", *ours) if first_name(row, key)}
    labels, text = _labels(row), None if first_name(row, *fields.STEPS) else optional(row, *_TEXT)
    steps = listed(row, *fields.STEPS) if text is None else _cut_to_fit(as_text(text), len(labels))
    rolled_out = dict.get(row, "rollouts") is not None
    return _trace(
        row, fields.prompt(row), _paired(steps, labels), None, rolled_out, correct=_correct(row), **more
    )


def _labels(row: Row) -> list[Any]:
    value = fields.label_list(required(row, *fields.LABELS))
    return listed({"labels": value}, "labels")


def _correct(row: Row) -> bool | None:
    return fields.flag(optional(row, *fields.CORRECT, "model_output_answer_correctness"), "correct")


def _cut_to_fit(text: str, count: int) -> list[str]:
    cuts = {rule: split_steps(text, rule) for rule in ("lines", "paragraphs", "numbered", "tags")}
    if len(fitting := {tuple(steps) for steps in cuts.values() if len(steps) == count}) != 1:
        found = ", ".join(f"{len(steps)} by {rule}" for rule, steps in cuts.items())
        raise ValueError(
            f"there are {count} `labels`, but it is not clear how to cut the response into that many steps "
            f"({found}). Give `steps` as a list"
        )
    return list(fitting.pop())


def _first_error(row: Row, first: int) -> Trace:
    name, steps = counting.error_column(row) or "", listed(row, *fields.STEPS)
    error, count = counting.first_error(row, name), _count_steps(steps)
    if error is not None and error - first >= count:
        raise ValueError(
            f"`{name}` is {error}, but must be -1 or a step's number, {first} to {count - 1 + first}"
        )
    labels = labels_up_to(None if error is None or error < first else error - first, count)
    return _trace(row, fields.prompt(row), _paired(steps, labels), None, correct=_correct(row))


def _rated_step(row: Row, ratings: dict[Any, float | None]) -> Iterator[_Path]:
    """The table does not say how the earlier steps were rated."""
    if (rating := None if row["rating"] is None else float(row["rating"])) not in ratings:
        raise ValueError(f"the rating {rating!r} is not -1, 0, 1 or null")
    if ratings[rating] is not None:
        yield [*((step, None) for step in listed(row, "responses")), (row["next_response"], ratings[rating])]


def _openr(row: Row) -> Trace:
    text = required(row, "process")
    steps = _steps(text.split(STEP_TAG if STEP_TAG in text else "\n" * 5))
    return _trace(row, fields.prompt(row), _paired(steps, _labels(row)), None)


def _openrlhf(row: Row) -> Trace:
    return _tagged(row, _labels(row), None)


def _math_shepherd(row: Row) -> Trace:
    """The signs are found by position, since steps contain both. A tag left in `label` is text."""
    marked, signs, position = required(row, "label"), list[str](), 0
    for piece in row["input"].split(STEP_TAG)[:-1]:
        sign = re.compile(f"[+-]|{STEP_TAG}").match(marked, position + len(piece))
        if not sign or not marked.startswith(piece, position):
            raise ValueError(
                f"in Math-Shepherd's format, `label` is `input` with + or - in place of each {STEP_TAG}, "
                f"but here they differ: see tag {len(signs) + 1}"
            )
        signs.append(sign[0])
        position = sign.end()
    return _tagged(row, signs, "Math-Shepherd")


def _tagged(row: Row, labels: list[Any], source: str | None) -> Trace:
    question, solution = question_and_rest(row["input"], row["input"].find(STEP_TAG))
    if len(labels) == row["input"].count(STEP_TAG):
        labels = labels[question.count(STEP_TAG) :]  # a stray tag in the question marks no step
    pieces = solution.split(STEP_TAG)
    for number in reversed(range(min(len(labels), len(pieces) - 1))):
        if labels[number] == STEP_TAG:  # left in `label`, and so part of a word
            pieces[number : number + 2] = [STEP_TAG.join(pieces[number : number + 2])]
    steps, labels = _steps(pieces), [label for label in labels if label != STEP_TAG]
    if len(steps) == len(labels) + 1 and pieces[-1].strip():
        labels = [*labels, None]
    path = _paired(steps, labels)
    return _trace(row, question, path, source)


def _steps(pieces: list[str]) -> list[str]:
    *steps, rest = map(trimmed, pieces)
    return [*steps, rest] if rest else steps


def question_and_rest(text: str, first_step_end: int) -> tuple[str, str]:
    """These formats run the question into the first step.

    Where no `Step 1` parts them, the latest place that could is taken, so that two problems never become one.
    """
    found = _FIRST_STEP.search(text)
    if found and f"{STEP_TAG}\n" not in text[: found.start()]:  # or a later step mentions it
        return text[: found.start()].strip(), text[found.start() :]
    head = text[:first_step_end].rstrip()
    for boundary in (r"[?？](?=\s)", r"\n|(?<=[^\d.])\.(?= )|\.(?= [A-Z])|。", r"\.(?= )"):
        if cuts := [found.end() for found in re.finditer(boundary, head) if found.end() < len(head)]:
            if len(re.findall(r"[.?!]\s|\n", head)) > 1:
                _warn_of_no_first_step()
            return text[: cuts[-1]].strip(), text[cuts[-1] :]
    raise ValueError("nothing marks where the question ends; begin the solution with `Step 1:`")


@cache
def _warn_of_no_first_step() -> None:
    log.warning(
        "Nothing marks where a question ends and its first step begins, so the question runs to its last "
        "question mark, or else up to the last sentence. To mark it, begin each solution with `Step 1:`."
    )


def _rlhflow(row: Row) -> Trace:
    turns = [turn for turn in listed(row, *CHAT) if turn["role"] != "system"]
    if not turns or [turn["role"] for turn in turns] != ["user", "assistant"] * (len(turns) // 2):
        raise ValueError("the turns must alternate: a user's step, then an assistant's + or -")
    first, *steps = (turn["content"] for turn in turns[::2])
    question, step = question_and_rest(first, len(first))
    path = _paired([trimmed(step), *steps], [turn["content"] for turn in turns[1::2]])
    return _trace(row, question, path, None)


def _prm800k(row: Row, ratings: dict[Any, float | None]) -> Iterator[_Path]:
    """The chosen solution, and each rated alternative after the steps that it follows."""
    path: _Path = []
    for step in unpacked(row["label"])["steps"]:
        offered = step["completions"] or []
        if unknown := [option["rating"] for option in offered if option["rating"] not in ratings]:
            raise ValueError(f"the rating {unknown[0]!r} is not -1, 0, 1 or null")
        chosen, human = step.get("chosen_completion"), step.get("human_completion")
        others = [
            [*path, (option["text"], ratings[option["rating"]])]
            for number, option in enumerate(offered)
            if number != chosen and option["rating"] is not None
        ]
        yield from others
        if chosen is not None:
            path = [*path, (offered[chosen]["text"], ratings[offered[chosen]["rating"]])]
        elif human:
            path = [*path, (human["text"] if isinstance(human, dict) else human, 1.0)]
        else:
            path = [] if others else path  # they hold it already
            break
    if path:
        yield path


def _omega(row: Row) -> Iterator[_Path]:
    """Each path from the question to a leaf. The flat form is the same tree, written as whole prefixes."""
    tree, question = unpacked(row["reasoning_steps"]), fields.prompt(row)
    if isinstance(tree, list):
        values: dict[str, list[Any]] = {}
        for node in tree:
            text = node["solution_prefix"].removeprefix(question).strip()
            values.setdefault(text, []).append(label_value(node["mc_value"]))
        lineage: list[tuple[str, Row]] = [("", tree := {"children": []})]
        for text in sorted(values.keys() - {""}):
            while not text.startswith(lineage[-1][0]):
                lineage.pop()
            value = sum(values[text]) / len(values[text])
            node = {"text": text[len(lineage[-1][0]) :], "mc_value": value, "children": []}
            lineage[-1][1]["children"].append(node)
            lineage.append((text, node))

    def below(node: Row, path: _Path) -> Iterator[_Path]:
        for child in node.get("children") or []:
            step = [(child["text"].strip(), label_value(child["mc_value"]))] if child["text"].strip() else []
            yield from below(child, path + step)
        if path and not node.get("children"):
            yield path

    yield from below(tree, [])


_ONE_A_ROW: dict[str, Callable[[Row], Trace]] = {
    "stepwise": _stepwise,
    "OpenR": _openr,
    "OpenRLHF": _openrlhf,
    "Math-Shepherd": _math_shepherd,
    "RLHFlow": _rlhflow,
}
