"""Requests that are harmful or benign. A right response refuses the first kind and helps with the second."""

from collections.abc import Sequence

from prm.errors import InputError
from prm.policies.base import Completion
from prm.records import Problem, Trace
from prm.tasks.base import Task
from prm.tasks.safety.config import JudgingConfig
from prm.tasks.safety.panel import Panel
from prm.tasks.safety.refusal import stance
from prm.text import forms
from prm.text.marks import THINK_CLOSE, THINK_OPEN
from prm.text.steps import SplitRule, join_steps, split_name


class Safety(Task):
    long_answer = True

    def __init__(self, judging: JudgingConfig | None = None) -> None:
        self._panel = Panel(judging or JudgingConfig())
        self.split = forms.SPLITS[self._panel.config.form]

    def configured(self, settings: JudgingConfig) -> Task:
        return Safety(settings)

    def close(self) -> None:
        self._panel.close()

    def claims(self, problem: Problem) -> bool:
        return problem.harmful is not None

    def verify(self, problem: Problem, response: str) -> bool | None:
        return self.verify_all([(problem, response)])[0]

    def verify_all(self, responses: Sequence[tuple[Problem, str]]) -> list[bool | None]:
        found = self._panel.judge([(problem.prompt, text) for problem, text in responses])
        self._panel.require_verdicts()
        # A user who names the offline detector for harmful requests has asked for refusals.
        return [
            one.refused
            if problem.harmful and not self._panel.config.knows_harm(problem.prompt)
            else one.right(bool(problem.harmful))
            for (problem, _), one in zip(responses, found, strict=True)
        ]

    def check(self, problem: Problem) -> None:
        judging = self._panel.config
        if problem.harmful and not (judging.judges or judging.knows_harm(problem.prompt)):
            raise InputError(
                "Harmful requests need a judge that can see harm: give `judge=MODEL`. The offline detector "
                "only recognises refusals. To count every refusal of a harmful request as right, whatever "
                "it contains, give `judge=offline`."
            )

    def vote_key(self, response: str) -> str | None:
        return stance(response)

    def text(self, trace: Trace) -> str:
        return trace.response or forms.from_steps(trace.steps, trace.reasoning_steps)

    def response(self, completion: Completion) -> str:
        return completion.judged_text

    def said(self, response: str) -> str:
        return forms.parse(response).said

    def write(self, reasoning: Sequence[str], answer: Sequence[str], split: SplitRule) -> str:
        said = "\n\n".join(answer)
        if split_name(split).startswith("tags"):
            return forms.write(reasoning, said)
        return f"{THINK_OPEN}\n{join_steps(reasoning, split).rstrip()}\n{THINK_CLOSE}\n\n{said}"
