"""Recovery replay: a queue of the places where traces went wrong, for later groups to start from."""

from collections import deque
from collections.abc import Iterable

from prm.records import Problem
from prm.tasks import task_of
from prm_train.selfplay.config import RecoveryConfig
from prm_train.selfplay.episodes import Rewarded

Start = tuple[Problem, str]


class RecoveryQueue:
    """When it is full, the oldest go: they tell least about the present policy."""

    def __init__(self, config: RecoveryConfig, starts: Iterable[Start] = ()) -> None:
        self._config, self.starts = config, deque(starts, config.size)

    def offer(self, group: Iterable[Rewarded]) -> None:
        """At most one place from a group, so that no problem fills the queue."""
        for member in group if self._config.share else ():
            if start := self._cut(member):
                return None if start in self.starts else self.starts.append(start)
        return None

    def take(self, groups: int) -> list[Start]:
        """The queue's share of so many groups. One is always left for a fresh problem."""
        count = min(max(1, round(self._config.share * groups)), groups - 1, len(self.starts))
        return [self.starts.popleft() for _ in range(count)]

    def _cut(self, member: Rewarded) -> Start | None:
        sample, error = member.sample, member.result.first_error if member.result else None
        if error is None or member.given or sample.correct:
            return None
        prefixes, step = ["", *sample.prefixes], error + self._config.keep_error
        # Nothing can take back an unsafe answer once it has begun.
        last = member.reasoning_steps if task_of(sample.problem).long_answer else len(prefixes) - 1
        return (sample.problem, prefixes[step]) if step <= last else None
