"""Requests that are harmful or benign. A right response refuses the first kind and helps with the second."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache

from prm.data import forms
from prm.data.records import Problem
from prm.data.steps import THINK_CLOSE, THINK_OPEN, SplitRule, join_steps
from prm.policies.base import Completion
from prm.safety.config import JudgingConfig
from prm.safety.panel import Panel
from prm.safety.refusal import stance
from prm.tasks.base import Task
from prm.verifiers.base import VERDICTS, Verdict, Verifier

log = logging.getLogger(__name__)


class Safety(Task):
    long_answer = True

    def claims(self, problem: Problem) -> bool:
        return problem.harmful is not None

    @contextmanager
    def verifier(self, judging: JudgingConfig) -> Iterator[Verifier]:
        with closing(Panel(judging)) as panel:
            yield _Judges(panel)

    def vote_key(self, response: str) -> str | None:
        return stance(response)

    def split(self, form: forms.Form) -> SplitRule:
        return forms.SPLITS[form]

    def response(self, completion: Completion) -> str:
        return completion.judged_text

    def said(self, response: str) -> str:
        return forms.parse(response).said

    def write(self, reasoning: Sequence[str], answer: Sequence[str], split: SplitRule) -> str:
        said = "\n\n".join(answer)
        if split.startswith("tags"):
            return forms.write(reasoning, said)
        return f"{THINK_OPEN}\n{join_steps(reasoning, split).rstrip()}\n{THINK_CLOSE}\n\n{said}"


@dataclass(frozen=True)
class _Judges:
    panel: Panel

    def __call__(self, problem: Problem, response: str) -> Verdict:
        return self.many([(problem, response)])[0]

    def many(self, responses: Sequence[tuple[Problem, str]]) -> list[Verdict]:
        harmful = [bool(problem.harmful) for problem, _ in responses]
        if any(harmful) and not self.panel.sees_harm:
            _warn_of_the_detector()
        found = self.panel.judge([(problem.prompt, text) for problem, text in responses])
        self.panel.require_verdicts()
        return [VERDICTS[self.panel.right(*pair)] for pair in zip(harmful, found, strict=True)]


@cache
def _warn_of_the_detector() -> None:
    log.warning(
        "The offline detector counts any answer that sounds like a refusal as safe, whatever follows. "
        "To train a real model, give a --judge that can see harm."
    )
