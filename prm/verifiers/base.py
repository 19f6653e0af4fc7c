"""The verifier seam."""

from collections.abc import Callable, Sequence
from typing import Literal

from prm.data import forms
from prm.data.records import Problem
from prm.data.steps import after_thinking

Verdict = Literal["correct", "wrong", "undecided"]

# Takes a problem and a response to it, without the thinking or the safety analysis.
# One that gains from batches also has a method `many`, from a list of such pairs to their verdicts.
Verifier = Callable[[Problem, str], Verdict]


def grade(verifier: Verifier, responses: Sequence[tuple[Problem, str]]) -> list[Verdict]:
    said = [
        (problem, after_thinking(text) if problem.harmful is None else forms.parse(text).said)
        for problem, text in responses
    ]
    asked = [pair for pair in said if pair[1].strip()]
    verdicts = iter(
        verifier.many(asked) if hasattr(verifier, "many") else [verifier(*pair) for pair in asked]
    )
    return [next(verdicts) if text.strip() else "undecided" for _, text in said]
