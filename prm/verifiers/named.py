"""A verifier by its name: `math`, or the user's own `module:function`."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prm.data.records import Problem
from prm.errors import InputError, PRMError
from prm.verifiers.base import Verdict, Verifier
from prm.verifiers.math import MathVerifier

MATH = "math"
_VERDICTS: dict[object, Verdict] = {
    "correct": "correct", "wrong": "wrong", "undecided": "undecided", True: "correct", False: "wrong",
    None: "undecided",
}  # fmt: skip


@contextmanager
def open_verifier(name: str) -> Iterator[Verifier]:
    if name == MATH:
        with MathVerifier() as verifier:
            yield verifier
    else:
        yield _imported(name)


def _imported(name: str) -> Verifier:
    module, colon, attribute = name.partition(":")
    if not colon:
        raise InputError(f"The verifier {name!r} is neither `{MATH}` nor written as module:function.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a file here hides no installed package
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(f"Cannot import the verifier {name}: {error!r}") from None

    def verify(problem: Problem, response: str) -> Verdict:
        try:
            verdict = function(problem, response)
        except Exception as error:
            raise PRMError(f"The verifier {name} failed on {response[-60:]!r}: {error!r}") from error
        try:
            return _VERDICTS[verdict]
        except (KeyError, TypeError):
            raise PRMError(
                f"The verifier {name} gave {verdict!r}, which is none of {[*_VERDICTS]}."
            ) from None

    return verify
