"""Reads `[answer, reference]` lines and writes verdicts, until its input closes or a check overruns."""

import json
import re
import resource
import signal
import sys
from contextlib import suppress
from fractions import Fraction
from typing import Any

from math_verify import parse, verify
from sympy import Expr, Float, Interval, Rational, Tuple

from prm.verifiers.numbers import quantity, respell, rounds

DIGITS = 60


def read(text: str) -> list[Any]:
    if (number := quantity(text)) and number.unit != "%":
        return [Rational(number.value.numerator, number.value.denominator)]
    text = re.sub(r"^\\\((.*)\\\)$", r"\1", respell(text).strip("$ "))
    text = re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", re.sub(r"(?<![\\A-Za-z])pi\b", r"\\pi ", text))
    return parse(f"\\boxed{{{text}}}", parsing_timeout=None, raise_on_error=True)


def judge(answer: str, reference: str) -> str:
    try:
        given, expected = read(answer), read(reference)
        if not given or not expected:
            return "undecided"
        if "%" not in answer + reference and (same := _same_real(given[0], expected[0], answer)) is not None:
            return "correct" if same else "wrong"
        pairs = zip(*map(_coordinates, (given[0], expected[0])), strict=False)
        if "%" not in answer + reference and any(_same_real(a, b, "") is False for a, b in pairs):
            return "wrong"
        # The default of 6 places would call any two small numbers equal.
        if verify(expected, given, float_rounding=15, timeout_seconds=None, raise_on_error=True):
            return "correct"
    except Exception:
        return "undecided"
    # What math-verify cannot parse it keeps as a string, and unequal strings prove nothing.
    unparsed = any(all(isinstance(form, str) for form in forms) for forms in (given, expected))
    return "undecided" if unparsed else "wrong"


def _coordinates(value: Any) -> tuple[Any, ...]:
    return tuple(value.args) if isinstance(value, Tuple | Interval) else ()


def _same_real(given: Any, expected: Any, written: str) -> bool | None:
    """By relative difference, where the library's is absolute. None unless both are real and not zero."""
    if not all(
        isinstance(side, Expr) and not side.is_Matrix and side.is_number for side in (given, expected)
    ):
        return None
    exact = [
        side.xreplace({f: Rational(str(f)) for f in side.atoms(Float)}).doit() for side in (given, expected)
    ]
    if all(side.is_Rational for side in exact) and not quantity(written):
        return bool(exact[0] == exact[1])
    a, b = (side.evalf(DIGITS) for side in exact)
    if not (a.is_Float and b.is_Float and a.is_comparable and b.is_comparable):
        return None
    if abs(a - b) <= abs(b) / 10 ** (DIGITS - 10):
        return True
    decimal = quantity(written)
    return bool(decimal and abs(a - b) <= abs(b) / 100 and rounds(decimal, Fraction(str(b))))


def main(timeout: float, memory_mb: int) -> None:
    judge("\\sqrt{x}", "0.5")  # the parser's first use is slow, and must not count against an answer
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (memory_mb * 2**20,) * 2)
    print("ready", flush=True)
    for line in sys.stdin:
        # With no handler the alarm ends the process, even inside C code and even if the parent is gone.
        signal.setitimer(signal.ITIMER_REAL, timeout)
        verdict = judge(*json.loads(line))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(verdict, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
