"""Cutting free text into steps, and joining steps again."""

import re
from collections.abc import Iterable
from typing import Literal

SplitRule = Literal["lines", "paragraphs"]

SEPARATORS: dict[SplitRule, str] = {"lines": "\n", "paragraphs": "\n\n"}
_BREAKS = {"lines": re.compile(r"\n"), "paragraphs": re.compile(r"\n[^\S\n]*\n")}


def step_spans(text: str, rule: SplitRule) -> list[tuple[int, int]]:
    """Each step's character range, without the white space around it."""
    spans = []
    start = 0
    for stop in [*(found.start() for found in _BREAKS[rule].finditer(text)), len(text)]:
        piece = text[start:stop]
        if piece.strip():
            spans.append((stop - len(piece.lstrip()), start + len(piece.rstrip())))
        start = stop
    return spans


def split_steps(text: str, rule: SplitRule) -> list[str]:
    return [text[start:stop] for start, stop in step_spans(text, rule)]


def join_steps(steps: Iterable[str], rule: SplitRule) -> str:
    """The steps as a prefix to continue: the last one is followed by the separator too."""
    return "".join(step + SEPARATORS[rule] for step in steps)
