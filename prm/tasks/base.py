"""The task seam: all that differs between kinds of problem."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from prm.policies.base import Completion
from prm.records import Problem, problem_key
from prm.tasks.base import Verifier
from prm.tasks.safety.config import JudgingConfig
from prm.text.forms import Form
from prm.text.marks import after_thinking
from prm.text.steps import SplitRule, join_steps


class Task(ABC):
    """How to recognise a problem, verify a response and count its vote. The rest has defaults."""

    # True where the answer spans several steps, and nothing later can take back one that has begun.
    long_answer = False

    @abstractmethod
    def claims(self, problem: Problem) -> bool:
        """Whether the problem is of this kind."""

    @abstractmethod
    def verifier(self, judging: JudgingConfig) -> AbstractContextManager[Verifier]:
        """It should start nothing until a verdict needs it."""

    @abstractmethod
    def vote_key(self, response: str) -> str | None:
        """What a response votes for; None if it has no answer."""

    def ballots(self, responses: Sequence[str]) -> list[str | None]:
        """The vote of each response to one problem, with equal answers spelled alike."""
        return list(map(self.vote_key, responses))

    def check(self, problem: Problem, judging: JudgingConfig) -> None:  # noqa: B027
        """Refuse a problem whose verdicts would be false."""

    def split(self, form: Form) -> SplitRule:
        """How responses are cut into steps, unless the user says otherwise."""
        return "lines"

    def response(self, completion: Completion) -> str:
        """A completion's text, as `said` and `vote_key` take it."""
        return "" if completion.thinking else completion.text

    def said(self, response: str) -> str:
        """The part that the verifier sees."""
        return after_thinking(response)

    def answers(self, completion: Completion) -> bool:
        """Whether it says anything after its reasoning."""
        return bool(self.said(self.response(completion)).strip())

    def write(self, reasoning: Sequence[str], answer: Sequence[str], split: SplitRule) -> str:
        """Given steps, as a policy would have written them."""
        return join_steps([*reasoning, *answer], split)

    def identity(self, problem: Problem) -> str:
        """Equal for two wordings of one problem, so that a test problem is never trained on."""
        return problem_key(problem.prompt)

    def example(self, problem: Problem, number: int, rng: random.Random) -> Problem:
        """The problem with its `number`th worked solution. Only a task with a solver has more than one."""
        return problem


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
