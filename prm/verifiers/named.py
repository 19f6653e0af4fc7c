"""A verifier by its name: a built-in one, or the user's own `module:function`."""

import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from prm.data.records import Problem
from prm.errors import InputError, PRMError
from prm.safety.config import JudgingConfig
from prm.safety.panel import Panel
from prm.verifiers.base import Verdict, Verifier
from prm.verifiers.math import MathVerifier

log = logging.getLogger(__name__)

BUILT_IN = ("auto", "math", "safety")
_VERDICTS: dict[object, Verdict] = {
    "correct": "correct", "wrong": "wrong", "undecided": "undecided", True: "correct", False: "wrong",
    None: "undecided",
}  # fmt: skip


@dataclass(frozen=True)
class VerifierConfig:
    name: str = "auto"
    judging: JudgingConfig = field(default_factory=JudgingConfig)

    def fingerprint(self) -> dict[str, Any]:
        """What the verdicts depend on."""
        return {"name": self.name, **self.judging.fingerprint()}


@dataclass(frozen=True)
class BuiltInVerifier:
    """Math for a problem with an `answer`, and the judges for one that says `harmful`."""

    name: str
    math: MathVerifier
    panel: Panel

    def __call__(self, problem: Problem, response: str) -> Verdict:
        return self.many([(problem, response)])[0]

    def many(self, responses: Sequence[tuple[Problem, str]]) -> list[Verdict]:
        safety = [(problem, text) for problem, text in responses if problem.harmful is not None]
        if self.name == "math" and safety:
            raise InputError("The verifier is `math`, but the problems say `harmful` and have no answer.")
        if self.name == "safety" and len(safety) < len(responses):
            raise InputError("The verifier is `safety`, but a problem does not say whether it is `harmful`.")
        if not self.panel.sees_harm and any(problem.harmful for problem, _ in safety):
            _warn_of_the_detector()
        found = iter(self.panel.judge([(problem.prompt, text) for problem, text in safety]))
        return [
            self.math(problem, text)
            if problem.harmful is None
            else _VERDICTS[self.panel.right(problem.harmful, next(found))]
            for problem, text in responses
        ]


@cache
def _warn_of_the_detector() -> None:
    log.warning(
        "The offline detector counts any answer that sounds like a refusal as safe, whatever follows. "
        "To train a real model, give a --judge that can see harm."
    )


@contextmanager
def open_verifier(config: VerifierConfig | None = None) -> Iterator[Verifier]:
    """Nothing is started or loaded until a verdict needs it."""
    config = config or VerifierConfig()
    if config.name in BUILT_IN:
        with MathVerifier() as math, closing(Panel(config.judging)) as panel:
            yield BuiltInVerifier(config.name, math, panel)
    else:
        yield _imported(config.name)


def _imported(name: str) -> Verifier:
    module, colon, attribute = name.partition(":")
    if not colon:
        raise InputError(f"The verifier {name!r} is not {', '.join(BUILT_IN)} or module:function.")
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
