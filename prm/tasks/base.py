"""The task seam: all that differs between kinds of problem."""

import random
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from prm.answers.finding import final_answer
from prm.policies.base import Completion
from prm.records import Problem, Trace, is_step
from prm.text.marks import after_thinking
from prm.text.messages import problem_key
from prm.text.steps import SplitRule, join_steps

# A number is partial credit, above 0 and below 1. Where a response must be right or wrong, it is wrong.
Verdict = Literal["correct", "wrong", "undecided"] | float
Outcome = Literal["correct", "wrong", "undecided", "cut_off"]
VERDICTS: dict[object, Verdict] = {
    "correct": "correct", "wrong": "wrong", "undecided": "undecided", True: "correct", False: "wrong",
    None: "undecided",
}  # fmt: skip
_CONCLUSION = re.compile(
    r"####|\\boxed|\\fbox|# answer|<answer>|\banswer(?: is\b|\**:)|^A:|答案", re.I | re.M
)


def outcome_of(verdict: Verdict | Outcome) -> Outcome:
    return verdict if isinstance(verdict, str) else "wrong"


def credit_of(verdict: Verdict | Outcome) -> float:
    return float(verdict == "correct" if isinstance(verdict, str) else verdict)


class Task(ABC):
    """A kind of problem. It must say how to `verify` a response; the rest has defaults."""

    split: SplitRule = "lines"  # a rule, or a method from a response to its steps
    # True where the answer spans several steps, and nothing later can take back one that has begun.
    long_answer = False

    @abstractmethod
    def verify(self, problem: Problem, response: str) -> Verdict | bool | None:
        """Judge a response without its thinking: True, False, credit from 0 to 1, or None if unclear."""

    def verify_all(self, responses: Sequence[tuple[Problem, str]]) -> Sequence[Verdict | bool | None]:
        """For a task that gains from batches."""
        return [self.verify(*pair) for pair in responses]

    def vote_key(self, response: str) -> str | None:
        """What a response votes for; None if it has no answer."""
        return final_answer(response) or self.said(response).strip().rpartition("\n")[2] or None

    def ballots(self, responses: Sequence[str]) -> list[str | None]:
        """The vote of each response to one problem, with equal answers spelled alike."""
        return list(map(self.vote_key, responses))

    def claims(self, problem: Problem) -> bool:
        """Whether the problem is of this kind."""
        return True

    def configured(self, settings: Any) -> "Task":
        """With the settings of its judges, if it has any. It starts nothing until a verdict needs it."""
        return self

    def close(self) -> None:  # noqa: B027
        """Stop whatever its verdicts have started."""

    def check(self, problem: Problem) -> None:  # noqa: B027
        """Refuse a problem whose verdicts would be false."""

    def text(self, trace: Trace) -> str:
        """A given trace, as `said` and `vote_key` take it."""
        return trace.text

    def response(self, completion: Completion) -> str:
        """The same of a sampled one."""
        return "" if completion.thinking else completion.text

    def said(self, response: str) -> str:
        """The part that is verified."""
        return after_thinking(response)

    def answers(self, completion: Completion) -> bool:
        """Whether it says anything after its reasoning."""
        return bool(self.said(self.response(completion)).strip())

    def ends_right(self, trace: Trace) -> bool | None:
        """Whether a trace is a whole response with a right answer, by its verdict or else by its labels.

        Many files hold prefixes too, so right labels count only if the last step states an answer.
        """
        if trace.correct is not None or not trace.labels:
            return trace.correct
        if False in trace.labels:
            return None if trace.labels[-1] else False
        last = trace.segments[-1]
        closes = trace.is_run and not isinstance(last, str) and is_step(last) and not last.tool_calls
        whole = self.long_answer or closes or _CONCLUSION.search(trace.steps[-1])
        return True if whole and None not in trace.labels else None

    def write(self, reasoning: Sequence[str], answer: Sequence[str], split: SplitRule) -> str:
        """Given steps, as a policy would have written them."""
        return join_steps([*reasoning, *answer], split)

    def identity(self, problem: Problem) -> str:
        """Equal for two wordings of one problem, so that a test problem is never trained on."""
        return problem_key(problem.prompt)

    def example(self, problem: Problem, number: int, rng: random.Random) -> Problem:
        """The problem with its `number`th worked solution. Only a task with a solver has more than one."""
        return problem
