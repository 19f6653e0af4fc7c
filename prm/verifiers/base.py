"""The verifier seam."""

from collections.abc import Callable
from typing import Literal

from prm.data.records import Problem

Verdict = Literal["correct", "wrong", "undecided"]

# Takes a problem and the whole response to it.
Verifier = Callable[[Problem, str], Verdict]
