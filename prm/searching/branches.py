"""Solutions under way, and how a policy lengthens them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from prm.policies.base import Completion, Policy, Request, SamplingConfig
from prm.records import Problem
from prm.scoring import Failed, Scored, unread
from prm.settings import derive_seed
from prm.tasks import task_of
from prm.text.steps import pause_mark, step_end


@dataclass(frozen=True)
class Branch:
    problem: Problem
    text: str = ""
    state: Literal["pause", "stop", "length"] = "pause"
    tokens: int = 0  # in its text
    spent: int = 0  # generated since it left its parent, and perhaps not all kept
    thinking: bool = False
    opened: bool = True
    steps: tuple[str, ...] = ()  # these two once the PRM has read it
    score: Scored | None = None
    unread: bool = False  # a critic gave no verdict on it

    @property
    def finished(self) -> Completion:
        return Completion(self.text, "stop", thinking=self.thinking, opened=self.opened)

    @property
    def merit(self) -> tuple[float, list[float]]:
        """Under `min`, traces that share their worst step tie; the next worst then decides."""
        assert self.score
        return self.score.reward, sorted(self.score.scores)

    def scored(self, result: Scored | Failed) -> "Branch":
        if isinstance(result, Failed):
            return replace(self, unread=bool(unread(result)))
        if self.state == "stop" and not task_of(self.problem).answers(self.finished):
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
        )


@dataclass(frozen=True)
class Fork:
    parent: Branch
    n: int
    seed: int


def grow_to_end(policy: Policy, forks: Sequence[Fork]) -> list[list[Branch]]:
    groups = policy.generate([Request(f.parent.problem.prompt, f.parent.text, f.n, f.seed) for f in forks])
    return [list(map(fork.parent.extended, group)) for fork, group in zip(forks, groups, strict=True)]


def grow_one_step(policy: Policy, forks: Sequence[Fork], sampling: SamplingConfig) -> list[list[Branch]]:
    """Each fork's children. A policy may pause inside a step, or past its end, so some take several calls."""
    children: list[list[Branch]] = [[] for _ in forks]
    waiting = [(number, replace(f, parent=replace(f.parent, spent=0))) for number, f in enumerate(forks)]
    while waiting:
        groups = policy.generate([_request(fork, sampling) for _, fork in waiting])
        asked, waiting = waiting, []
        for (number, fork), group in zip(asked, groups, strict=True):
            for sample, completion in enumerate(group):
                child = fork.parent.extended(completion)
                if whole := _at_step_end(child, forks[number].parent, sampling):
                    children[number].append(whole)
                else:
                    waiting.append((number, Fork(child, 1, derive_seed(fork.seed, sample))))
    return children


def _request(fork: Fork, sampling: SamplingConfig) -> Request:
    parent, pause = fork.parent, pause_mark(sampling.split)
    room = sampling.max_new_tokens - parent.tokens
    return Request(parent.problem.prompt, parent.text, fork.n, fork.seed, pause=pause, max_tokens=room)


def _at_step_end(child: Branch, parent: Branch, sampling: SamplingConfig) -> Branch | None:
    start = len(parent.text)
    end = step_end(child.text, start, sampling.split, more=child.state != "stop")
    if end is not None:
        kept = math.ceil(child.spent * (end - start) / (len(child.text) - start))
        child = replace(child, text=child.text[:end], state="pause", tokens=parent.tokens + kept)
    if child.state == "pause" and child.tokens >= sampling.max_new_tokens:
        return replace(child, state="length")
    return None if end is None and child.state == "pause" else child
