"""Checking a response's closing equation, in exact fractions."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

from prm.records import Problem
from prm.tasks.base import Verdict
from prm.tasks.game24.solver import TARGET
from prm.text.messages import prompt_text

LONGEST_LINE = 400

_PUZZLE = re.compile(r"\s*(?:[0-9]{1,3}(?: *, *|[ \t]+)){3}[0-9]{1,3}\s*")
# Each is replaced until none is left, in this order.
_SPELLINGS = {
    r"\\times|\\cdot|[\u00d7\u00b7]|(?<=[\d) ])x(?=[\d( ])": "*",
    r"\\div|\u00f7": "/",
    "\u2212": "-",
    r"\\left|\\right|\\[()\[\]]|\$|`|</?answer>": "",
    r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}": r"((\1)/(\2))",
    r"\\boxed\{([^{}]*)\}": r" \1 ",
    r"\\?[{\[]": "(",
    r"\\?[}\]]": ")",
    r"(?<=[\d)]) *(?=\()|(?<=\)) *(?=\d)": "*",
}
# What may lead up to the expression. Any other word, such as sqrt, may be part of it.
_LEAD = (
    r"\s*+(?:[-*] |\d\. )?[#*\s]*+(?:step \d+[:.])?"
    r"(?:[^\d(\\]*(?:[:,]|\b(?:is|so|thus|therefore|hence|then|get|gives|have)\b))?[#*\s]*+"
)
_EQUATION = re.compile(
    rf"{_LEAD}([\d(][-+*/()\d\s]*)=(?:[-+*/()\d\s]*=)*\s*(-?\d+)[\s.!*]*", re.ASCII | re.IGNORECASE
)
_CLOSERS = ("", "\\]", "$$", "```", "</answer>")
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def puzzle_numbers(problem: Problem) -> list[int] | None:
    """In rising order; None if the prompt is anything but four whole numbers."""
    text = prompt_text(problem.prompt)
    return sorted(map(int, re.findall(r"\d+", text))) if _PUZZLE.fullmatch(text) else None


def closing_equation(response: str) -> tuple[str, int] | None:
    """The last line's expression, and the value that is claimed for it."""
    line = next((one for one in reversed(response.split("\n")) if one.strip() not in _CLOSERS), "")
    if len(line) > LONGEST_LINE:
        return None
    for pattern, plain in _SPELLINGS.items():
        while (respelled := re.sub(pattern, plain, line)) != line:
            line = respelled
    found = _EQUATION.fullmatch(line)
    return (found[1].strip(), int(found[2])) if found else None


def verify(problem: Problem, response: str) -> Verdict:
    """Right if the expression uses each number once, comes to 24, and says so. The steps are not checked."""
    if not (equation := closing_equation(response)):
        return "undecided"
    expression, claimed = equation
    used: list[int] = []
    try:
        value = _value(ast.parse(expression, mode="eval").body, used)
    except (SyntaxError, MemoryError):
        return "undecided"
    except (ValueError, ZeroDivisionError):
        return "wrong"
    return "correct" if value == claimed == TARGET and sorted(used) == puzzle_numbers(problem) else "wrong"


def _value(node: ast.expr, used: list[int]) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left, used), _value(node.right, used))
    raise ValueError("the game has only + - * / between two numbers")
