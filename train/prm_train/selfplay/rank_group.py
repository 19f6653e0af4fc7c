"""Rank 0 runs the loop, and has all ranks do the parts that need them.

Only it meets the verifier and the service, whose failures could otherwise send ranks different ways.
"""

from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from prm_train.engine.ranks import on_first_rank
from prm_train.engine.stopping import Signals

M = TypeVar("M")
P = ParamSpec("P")
T = TypeVar("T")


class RankGroup(Generic[M]):
    def __init__(self, member: M) -> None:
        self.member, self.signals = member, Signals()
        self.broken = False  # a call failed halfway, so the ranks cannot be asked to save

    def do(self, work: Callable[Concatenate[M, P], T], *arguments: P.args, **named: P.kwargs) -> T:
        """Call a method of every rank's member, and return this one's result. No signal breaks that off."""
        with self.signals.stopping(at_once=False):
            self.broken = True
            on_first_rank(lambda: (work, arguments, named))
            result = work(self.member, *arguments, **named)
            self.broken = False
        return result

    def dismiss(self) -> None:
        on_first_rank(lambda: None)

    def follow(self) -> None:
        """What the other ranks do until they are dismissed."""
        order: Any
        while order := on_first_rank(lambda: ()):
            order[0](self.member, *order[1], **order[2])
