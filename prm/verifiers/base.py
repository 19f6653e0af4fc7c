"""The verifier seam."""

from collections.abc import Callable
from typing import Literal

from prm.data.records import Problem
from prm.data.steps import after_thinking

Verdict = Literal["correct", "wrong", "undecided"]

# Takes a problem and a response to it, without the thinking.
Verifier = Callable[[Problem, str], Verdict]


def grade(verifier: Verifier, problem: Problem, response: str) -> Verdict:
    said = after_thinking(response)
    return verifier(problem, said) if said.strip() else "undecided"
