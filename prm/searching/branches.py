"""Solutions under way, and what a search method may ask for."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from prm.errors import PRMError
from prm.policies.base import Completion
from prm.records import Problem
from prm.scoring import Failed, Failure, Scored, unread
from prm.tasks import task_of
from prm.text.messages import Message


@dataclass(frozen=True)
class Branch:
    problem: Problem
    text: str = ""
    state: Literal["pause", "stop", "length"] = "pause"
    tokens: int = 0  # in its text
    spent: int = 0  # generated since it left its parent, and perhaps not all kept
    thinking: bool = False
    opened: bool = True
    skipped: bool = False  # the policy could not read its input
    message: Message | None = None  # if the prompt has tools, or a chat API was asked for
    failure: PRMError | None = None  # of the policy's server, which is no fault of the policy
    number: int = 0  # in the order of sampling, from 1; the root is 0
    parent: int = 0
    steps: tuple[str, ...] = ()  # these once the PRM has read it
    score: Scored | None = None
    error: Failure | None = None  # why it has no score
    unread: bool = False  # a critic gave no verdict on it

    @property
    def finished(self) -> Completion:
        return Completion(self.text, "stop", thinking=self.thinking, opened=self.opened)

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.calls if self.message else []

    @property
    def reward(self) -> float:
        assert self.score
        return self.score.reward

    @property
    def merit(self) -> tuple[float, list[float]]:
        """Under `min`, traces that share their worst step tie; the next worst then decides."""
        assert self.score
        return self.score.reward, sorted(self.score.scores)

    def scored(self, result: Scored | Failed) -> "Branch":
        if isinstance(result, Failed):
            return replace(self, error=result.error, unread=bool(unread(result)))
        if self.state == "stop" and not (self.calls or task_of(self.problem).answers(self.finished)):
            result = result.without_answer()
        return replace(self, score=result)

    def extended(self, completion: Completion) -> "Branch":
        return Branch(
            self.problem,
            self.text + completion.text,
            completion.finish_reason,
            self.tokens + completion.tokens,
            self.spent + completion.tokens,
            completion.thinking,
            completion.opened,
            completion.skipped,
            completion.message,
            completion.failure,
        )


@dataclass(frozen=True)
class Fork:
    """Asks for `n` children. With none, it says that the method may yet come back to this branch."""

    parent: Branch
    n: int
    seed: int = 0


class Budget(Protocol):
    """What a method reads of the search's settings."""

    @property
    def n(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def sure(self) -> float: ...


# A method at work: it yields forks, and is sent their scored children, in the forks' order.
Searching = Generator[list[Fork], list[Branch], None]


def best_first(branches: Iterable[Branch]) -> list[Branch]:
    """Those that have a score."""
    return sorted((one for one in branches if one.score), key=lambda one: one.merit, reverse=True)


def distinct(branches: Iterable[Branch]) -> list[Branch]:
    return list({(one.state, one.steps): one for one in branches if one.score}.values())
