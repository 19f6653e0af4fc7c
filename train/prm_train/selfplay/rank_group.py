"""Rank 0 runs the loop, and has all ranks do the parts that need them.

Only it meets the verifier and the service, whose failures could otherwise send ranks different ways.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from prm.errors import PRMError
from prm_train.engine.launch import launched_ranks
from prm_train.engine.ranks import on_first_rank
from prm_train.engine.stopping import Signals, deferred_signals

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

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Rank 0's block, at whose end the others are dismissed."""
        try:
            yield
        except (PRMError, KeyboardInterrupt, SystemExit) as error:
            # Our own ranks are ended by their parent. A launcher's would wait for hours on the other nodes.
            if launched_ranks() > 1 and not self.broken:
                order = _end_with, (error,), dict[str, Any]()
                on_first_rank(lambda: order)
            raise
        on_first_rank(lambda: None)

    def follow(self) -> None:
        """What the other ranks do until they are dismissed."""
        order: Any
        with deferred_signals():  # a scheduler signals every rank, and rank 0 needs the others to save
            while order := on_first_rank(lambda: ()):
                order[0](self.member, *order[1], **order[2])


def _end_with(_: object, error: BaseException) -> None:
    raise error
