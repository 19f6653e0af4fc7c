"""Cutting free text into steps, and joining steps again."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator

Span = tuple[int, int]

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_BREAKS = {
    # What a pattern matches belongs to no step.
    "tags": re.compile(r"<Analysis>\s*\[?|\]?</Analysis>|</?(?:Step(?: ?\d+)?|Final Answer)>", re.IGNORECASE),
    "numbered": re.compile(r"^(?=[ \t#*]*+Step \d+\**[:.)])", re.IGNORECASE | re.MULTILINE),
    "paragraphs": re.compile(r"\n[^\S\n]*\n"),
    "lines": re.compile(r"\n"),
}
# The finest cut, whatever the text looks like, so that no choice of layout gives fewer steps.
_AUTO = re.compile(rf"{_BREAKS['tags'].pattern}|\n", re.IGNORECASE)
_OPENING = re.compile(
    r"^[ \t]*(?P<fence>`{3,}+(?![^\n]*`)|~{3,})|(?<!\\)(?:\$\$|\\\[|\\begin\{(?P<name>[A-Za-z]+\*?)\})",
    re.MULTILINE,
)


def _check_rule(rule: str) -> str:
    if not re.fullmatch(rf"(auto|{'|'.join(_BREAKS)})(:[1-9][0-9]{{0,5}})?", rule):
        raise ValueError(
            f"{rule!r} is not auto, {', '.join(_BREAKS)}, or one with a limit like paragraphs:16"
        )
    return rule


# A kind of break, and perhaps the most steps that a text may have: `lines`, `paragraphs:16`.
SplitRule = Annotated[str, AfterValidator(_check_rule)]


def step_spans(text: str, rule: SplitRule) -> list[Span]:
    """Each step's character range, without the white space and tags around it."""
    kind, _, limit = rule.partition(":")
    opening = re.match(rf"\s*{THINK_OPEN}", text)
    start = opening.end() if opening else 0
    thinking: list[Span] = []
    if (close := text.rfind(THINK_CLOSE)) >= 0:
        thinking, start = _spans(text, start, close, kind), close + len(THINK_CLOSE)
    rest = _spans(text, start, len(text), kind)
    if not limit or len(thinking) + len(rest) <= int(limit):
        return thinking + rest
    if thinking and rest and int(limit) > 1:
        return _merged(thinking, int(limit) - 1) + _merged(rest, max(1, int(limit) - len(thinking)))
    return _merged(thinking + rest, int(limit))


def split_steps(text: str, rule: SplitRule) -> list[str]:
    return [text[start:stop] for start, stop in step_spans(text, rule)]


def join_steps(steps: Iterable[str], rule: SplitRule) -> str:
    """The steps as a prefix to continue: the last one is followed by the separator too."""
    kind = rule.partition(":")[0]
    form = {"tags": "<Step>{}</Step>\n", "paragraphs": "{}\n\n", "auto": "{}\n\n"}.get(kind, "{}\n")
    return "".join(map(form.format, steps))


def pause_mark(rule: SplitRule) -> str:
    """Text that a policy writes at the end of every step but the last, and perhaps elsewhere."""
    return {"tags": "</Step>", "numbered": "Step", "paragraphs": "\n\n"}.get(rule.partition(":")[0], "\n")


def step_end(text: str, start: int, rule: SplitRule, more: bool) -> int | None:
    """Where to go on from after the first step that reaches past `start`; None if no step follows it.

    With `more`, the text is unfinished, and it is enough that a step could begin next.
    """
    kind, sequel = rule.partition(":")[0], ""
    if more:  # closing any display math shows that a break inside it is none
        names = dict.fromkeys(found["name"] for found in _OPENING.finditer(text) if found["name"])
        sequel = " 1: x\\]" + "".join(rf"\end{{{name}}}" for name in names) + "$$"
    starts = [first for first, stop in step_spans(text + sequel, kind) if stop > start]
    return len(text[: starts[1]].rstrip(" \t")) if len(starts) > 1 else None


def after_thinking(response: str) -> str:
    """What a response says once it has stopped thinking; nothing if it never did."""
    rest = response.rpartition(THINK_CLOSE)[2]
    return "" if rest.lstrip().startswith(THINK_OPEN) else rest


def _spans(text: str, start: int, stop: int, kind: str) -> list[Span]:
    part = text[start:stop]
    edges = [edge for block in _blocks(part) for edge in block]
    breaks = [
        found.span()
        for found in (_AUTO if kind == "auto" else _BREAKS[kind]).finditer(
            part, *_trimmed(part, 0, len(part))
        )
        if bisect_right(edges, found.start()) % 2 == 0
    ]
    pieces = (_trimmed(part, a, b) for (_, a), (b, _) in pairwise([(0, 0), *breaks, (len(part), 0)]))
    return [(start + a, start + b) for a, b in pieces if a < b]


def _trimmed(text: str, start: int, stop: int) -> Span:
    piece = text[start:stop]
    return stop - len(piece.lstrip()), start + len(piece.rstrip())


def _blocks(text: str) -> Iterator[Span]:
    """Code fences and display math. A fence left open runs to the end; math left open is plain text."""
    position, unclosed = 0, set[str]()
    while found := _OPENING.search(text, position):
        position = found.end()
        if fence := found["fence"]:
            closing = re.compile(rf"^[ \t]*{fence}{fence[0]}*(?=[ \t\r]*$)", re.MULTILINE).search(
                text, position
            )
            position = closing.end() if closing else len(text)
        else:
            end = rf"\end{{{found['name']}}}" if found["name"] else found[0].replace("[", "]")
            if end in unclosed or (index := text.find(end, position)) < 0:
                unclosed.add(end)
                continue
            position = index + len(end)
        yield found.start(), position


def _merged(spans: list[Span], limit: int) -> list[Span]:
    """Neighbours joined into `limit` spans of about equal length."""
    if len(spans) <= limit:
        return spans
    starts, cuts = [start for start, _ in spans], [0]
    for left in range(limit, 1, -1):
        here = starts[cuts[-1]]
        ideal = here + (spans[-1][1] - here) / left
        cut = bisect_left(starts, ideal)
        cut -= cut == len(starts) or ideal - starts[cut - 1] < starts[cut] - ideal
        cuts.append(min(max(cut, cuts[-1] + 1), len(spans) - left + 1))
    return [(starts[a], spans[b - 1][1]) for a, b in pairwise([*cuts, len(spans)])]
