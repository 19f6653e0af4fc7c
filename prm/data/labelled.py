"""Labelled traces out of a row, in each tool's format. Some formats hold many traces in one row."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prm.data import fields
from prm.data.fields import Row, label_value, listed, optional, required, unpacked
from prm.data.records import Trace, labels_up_to

STEP_TAG = "ки"
_FIRST_STEP = re.compile(r"Step 1\b(?![,'])")

# Steps, each with its label from 0 to 1.
_Path = list[tuple[str, float | None]]


def trace_format(row: Row) -> str | None:
    labels = unpacked(optional(row, *fields.LABELS))
    if isinstance(labels, dict) and "steps" in labels:
        return "PRM800K"
    if optional(row, "reasoning_steps") is not None:
        return "OmegaPRM"
    if labels is None:
        turns = unpacked(optional(row, "conversations", "messages"))
        return "RLHFlow" if isinstance(turns, list) and optional(row, *fields.PROMPT) is None else None
    if optional(row, *fields.STEPS) is not None:
        return (
            "stepwise" if isinstance(labels, list) or optional(row, "labels") is not None else "ProcessBench"
        )
    if optional(row, "process") is not None:
        return "OpenR"
    if STEP_TAG in str(row.get("input")):
        return "OpenRLHF" if isinstance(labels, list) else "Math-Shepherd"
    return None


def traces(row: Row, neutral: float | None) -> list[Trace]:
    """`neutral` is the label that PRM800K's rating 0 gets."""
    name = trace_format(row)
    if name == "PRM800K":
        return [_trace(row, fields.prompt(row), path, name) for path in _prm800k(row, neutral)]
    if name == "OmegaPRM":
        return [_trace(row, fields.prompt(row), path, name, rolled_out=True) for path in _omega(row)]
    return [_ONE_A_ROW[name or "stepwise"](row)]


def _trace(
    row: Row, prompt: Any, path: _Path, source: str | None, rolled_out: bool = False, **more: Any
) -> Trace:
    """One success among rollouts proves a step sound. Any other soft label is a probability."""
    values = [value for _, value in path]
    return Trace.model_validate(
        {
            "prompt": prompt,
            "completions": [step for step, _ in path],
            "labels": [
                None if value is None else value > 0 if rolled_out else value >= 0.5 for value in values
            ],
            "values": values if any(value not in (None, 0, 1) for value in values) else None,
            "answer": fields.answer(row)[0],
            "harmful": row.get("harmful"),
            "labelled_by": source,
            **more,
        }
    )


def _paired(steps: Sequence[str], labels: Sequence[Any]) -> _Path:
    if len(steps) != len(labels):
        raise ValueError(f"{len(steps)} steps but {len(labels)} labels")
    return list(zip(steps, map(label_value, labels), strict=True))


def _stepwise(row: Row) -> Trace:
    # Another tool's `split` is not ours.
    ours = ["format_version", "rollouts", "split", "labelled_by"] * ("format_version" in row)
    ours += ["correct"] * ("format_version" in row or isinstance(row.get("correct"), bool))
    more = {key: unpacked(row[key]) for key in ("values", "answer_step", *ours) if row.get(key) is not None}
    labels = listed(row, *fields.LABELS)
    return _trace(
        row,
        fields.prompt(row),
        _paired(listed(row, *fields.STEPS), labels),
        None,
        row.get("rollouts") is not None,
        **more,
    )


def _processbench(row: Row) -> Trace:
    steps, error = listed(row, *fields.STEPS), required(row, "label", "value")
    if not re.fullmatch(r"-?\d+(\.0)?", str(error).strip()) or not -1 <= float(error) < len(steps):
        raise ValueError(
            f"`label` is {error!r}, but must be -1 or the number of a step, 0 to {len(steps) - 1}"
        )
    labels = labels_up_to(None if float(error) < 0 else int(float(error)), len(steps))
    correct = row.get("final_answer_correct")
    return _trace(row, fields.prompt(row), _paired(steps, labels), None, correct=correct)


def _openr(row: Row) -> Trace:
    text = required(row, "process")
    steps = _steps(text.split(STEP_TAG if STEP_TAG in text else "\n" * 5))
    return _trace(row, fields.prompt(row), _paired(steps, listed(row, *fields.LABELS)), None)


def _openrlhf(row: Row) -> Trace:
    return _tagged(row, listed(row, *fields.LABELS), None)


def _math_shepherd(row: Row) -> Trace:
    """The signs are found by position, since steps contain both. A tag left in `label` is text."""
    marked, signs, position = required(row, "label"), list[str](), 0
    for piece in row["input"].split(STEP_TAG)[:-1]:
        sign = re.compile(f"[+-]|{STEP_TAG}").match(marked, position + len(piece))
        if not sign or not marked.startswith(piece, position):
            raise ValueError(
                f"`label` is not `input` with + or - for each {STEP_TAG}: see tag {len(signs) + 1}"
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
    *steps, rest = (piece.strip() for piece in pieces)
    return [*steps, rest] if rest else steps


def question_and_rest(text: str, first_step_end: int) -> tuple[str, str]:
    """These formats run the question into the first step. A wrong guess moves text, but never a label."""
    found = _FIRST_STEP.search(text)
    if found and f"{STEP_TAG}\n" not in text[: found.start()]:  # or a later step mentions it
        return text[: found.start()].strip(), text[found.start() :]
    for boundary in ("?\n", "? ", "\n", ". "):
        if (cut := text[:first_step_end].rstrip().find(boundary) + 1) > 0:
            return text[:cut].strip(), text[cut:]
    raise ValueError("there is no telling where the question ends; begin the solution with `Step 1:`")


def _rlhflow(row: Row) -> Trace:
    turns = [turn for turn in listed(row, "conversations", "messages") if turn["role"] != "system"]
    if not turns or [turn["role"] for turn in turns] != ["user", "assistant"] * (len(turns) // 2):
        raise ValueError("the turns must alternate: a user's step, then an assistant's + or -")
    first, *steps = (turn["content"] for turn in turns[::2])
    question, step = question_and_rest(first, len(first))
    path = _paired([step.strip(), *steps], [turn["content"] for turn in turns[1::2]])
    return _trace(row, question, path, None)


def _prm800k(row: Row, neutral: float | None) -> Iterator[_Path]:
    """The chosen solution, and each rated alternative after the steps that it follows."""
    ratings = {1: 1.0, 0: neutral, -1: 0.0, None: None}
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
    "ProcessBench": _processbench,
    "OpenR": _openr,
    "OpenRLHF": _openrlhf,
    "Math-Shepherd": _math_shepherd,
    "RLHFlow": _rlhflow,
}
