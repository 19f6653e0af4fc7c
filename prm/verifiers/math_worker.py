"""Reads `[answer, reference]` lines and writes verdicts, until its input closes or a check overruns."""

import json
import re
import signal
import sys
from typing import Any

from math_verify import parse, verify

_SCALES = {"thousand": 3, "million": 6, "billion": 9}


def read(text: str) -> list[Any]:
    """Parse an answer, after respelling what LaTeX would take for a product."""
    text = text.replace("\u2212", "-").strip("$ ")
    text = re.sub(r"(?<=\d)\\,(?=\d{3})", "", text)
    text = re.sub(r"^(-?)(\d+) (\d+/\d+)$", r"\1(\2+\3)", text)
    text = re.sub(rf" ({'|'.join(_SCALES)})$", lambda word: f"\\times 10^{_SCALES[word[1]]}", text)
    return parse(f"\\boxed{{{text}}}", parsing_timeout=None, raise_on_error=True)


def judge(answer: str, reference: str) -> str:
    if re.fullmatch(r"[A-Za-z ,'-]{3,}", answer) and re.search(r"\d", reference):
        return "undecided"  # it may be the number in words
    try:
        given, expected = read(answer), read(reference)
        if not given or not expected:
            return "undecided"
        # The default of 6 places would call any two small numbers equal.
        if verify(expected, given, float_rounding=15, timeout_seconds=None, raise_on_error=True):
            return "correct"
    except Exception:
        return "undecided"
    # What math-verify cannot parse it keeps as a string, and unequal strings prove nothing.
    unparsed = any(all(isinstance(form, str) for form in forms) for forms in (given, expected))
    return "undecided" if unparsed else "wrong"


def main(timeout: float) -> None:
    judge("1/2", "0.5")  # the parser's first use is slow, and must not count against an answer
    print("ready", flush=True)
    for line in sys.stdin:
        # With no handler the alarm ends the process, even inside C code and even if the parent is gone.
        signal.setitimer(signal.ITIMER_REAL, timeout)
        verdict = judge(*json.loads(line))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(verdict, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
