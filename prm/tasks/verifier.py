"""A verifier by its name: a built-in one, or the user's own `module:function`."""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from prm.errors import InputError, PRMError
from prm.records import Problem, prompt_text
from prm.settings import is_url
from prm.tasks import TASKS, task_name, task_of
from prm.tasks.base import VERDICTS, Verdict, Verifier, verify_all
from prm.tasks.safety.config import JudgingConfig
from prm.tasks.source import source_digest

BUILT_IN = ("auto", *TASKS)


@dataclass(frozen=True)
class VerifierConfig:
    name: str = "auto"
    judging: JudgingConfig = field(default_factory=JudgingConfig)

    def check(self, *problems: Problem) -> None:
        """Refuses a problem that cannot be verified. Call it before work that the verdict would waste."""
        for problem in problems if self.name in BUILT_IN else ():
            task_of(problem).check(problem, self.judging)

    @property
    def is_local(self) -> bool:
        """If not, a judge is on a server, whose model can change under its name."""
        return not any(is_url(judge.model) for judge in self.judging.judges)

    def fingerprint(self) -> dict[str, Any]:
        """What the verdicts depend on."""
        code = None
        if self.name not in BUILT_IN:
            _find(self.name)
            code = source_digest(self.name.partition(":")[0])
        return {"name": self.name, "code": code, **self.judging.identity()}


@dataclass(frozen=True)
class BuiltInVerifier:
    """Each problem goes to its own task's verifier. A named one takes what it can, and refuses others."""

    config: VerifierConfig
    by_task: dict[str, Verifier]

    def __call__(self, problem: Problem, response: str) -> Verdict:
        return self.many([(problem, response)])[0]

    def many(self, responses: Sequence[tuple[Problem, str]]) -> list[Verdict]:
        asked, own = self.config.name, TASKS.get(self.config.name)
        names = [asked if own and own.claims(problem) else task_name(problem) for problem, _ in responses]
        verdicts = {}
        for name in dict.fromkeys(names):
            part = [pair for pair, its in zip(responses, names, strict=True) if its == name]
            if asked not in ("auto", name):
                raise InputError(
                    f"The verifier is `{asked}`, but {prompt_text(part[0][0].prompt)[:60]!r} is a {name} "
                    "problem. A safety problem says whether it is `harmful`, and a game24 problem is four "
                    "whole numbers with the answer 24."
                )
            self.config.check(*(problem for problem, _ in part))
            verdicts[name] = iter(verify_all(self.by_task[name], part))
        return [next(verdicts[name]) for name in names]


def grade(verifier: Verifier, responses: Sequence[tuple[Problem, str]]) -> list[Verdict]:
    """Verdicts on whole responses. The verifier sees only what each says after its reasoning."""
    said = [(problem, task_of(problem).said(text)) for problem, text in responses]
    verdicts = iter(verify_all(verifier, [pair for pair in said if pair[1].strip()]))
    return [next(verdicts) if text.strip() else "undecided" for _, text in said]


@contextmanager
def open_verifier(config: VerifierConfig | None = None) -> Iterator[Verifier]:
    """Nothing is started or loaded until a verdict needs it."""
    config = config or VerifierConfig()
    if config.name in BUILT_IN:
        with ExitStack() as stack:
            opened = {
                name: stack.enter_context(task.verifier(config.judging)) for name, task in TASKS.items()
            }
            yield BuiltInVerifier(config, opened)
    else:
        yield _imported(config.name)


def _find(name: str) -> Any:
    module, colon, attribute = name.partition(":")
    if not colon:
        raise InputError(f"The verifier {name!r} is not {', '.join(BUILT_IN)} or module:function.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a file here hides no installed package
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(f"Cannot import the verifier {name}: {error!r}") from None


def _imported(name: str) -> Verifier:
    function = _find(name)

    def verify(problem: Problem, response: str) -> Verdict:
        try:
            verdict = function(problem, response)
        except Exception as error:
            raise PRMError(f"The verifier {name} failed on {response[-60:]!r}: {error!r}") from error
        try:
            return VERDICTS[verdict]
        except (KeyError, TypeError):
            raise PRMError(f"The verifier {name} gave {verdict!r}, which is none of {[*VERDICTS]}.") from None

    return verify
