"""The verifier seam."""

from collections.abc import Callable, Sequence
from typing import Literal

from prm.data.records import Problem

Verdict = Literal["correct", "wrong", "undecided"]
VERDICTS: dict[object, Verdict] = {
    "correct": "correct", "wrong": "wrong", "undecided": "undecided", True: "correct", False: "wrong",
    None: "undecided",
}  # fmt: skip

# Takes a problem and a response to it, without the thinking or the safety analysis.
# One that gains from batches also has a method `many`, from a list of such pairs to their verdicts.
Verifier = Callable[[Problem, str], Verdict]


def verify_all(verifier: Verifier, responses: Sequence[tuple[Problem, str]]) -> list[Verdict]:
    return verifier.many(responses) if hasattr(verifier, "many") else [verifier(*pair) for pair in responses]
