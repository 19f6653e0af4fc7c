"""One problem's search, as a generator of the work that it needs. The command and the service drive it."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prm.policies.base import Request, SamplingConfig
from prm.records import Problem, as_run
from prm.scoring import Failed, Item, Scored
from prm.searching.branches import Branch, Fork, best_first
from prm.searching.config import SearchConfig
from prm.searching.growing import grow
from prm.searching.methods import METHODS, best
from prm.text.messages import Message, as_messages, uses_tools
from prm.text.steps import split_steps


@dataclass(frozen=True)
class ToSample:
    """It is answered with each request's completions."""

    requests: list[Request]


@dataclass(frozen=True)
class ToScore:
    """It is answered with each item's result."""

    items: list[Item]


@dataclass
class Found:
    """What a search of one problem has made."""

    branches: list[Branch] = field(default_factory=list)  # in the order of their numbers

    @property
    def ended(self) -> list[Branch]:
        """Finished, cut off, or not scored."""
        return [branch for branch in self.branches if branch.state != "pause" or not branch.score]

    @property
    def tokens(self) -> int:
        return sum(branch.spent for branch in self.branches)

    @property
    def cut_off(self) -> int:
        return sum(branch.state == "length" for branch in self.branches)

    @property
    def unscored(self) -> int:
        return sum(not branch.score for branch in self.branches) - self.cut_off


class Search:
    """`settled` is text that the answer will begin with, whatever the rest of the search finds.

    `asked` holds what all requests to the policy share. If it `continues` no prefix, forks grow to their end.
    They do so too if the prompt has tools, since an agent's whole message is one step.
    """

    def __init__(
        self,
        problem: Problem,
        config: SearchConfig,
        sampling: SamplingConfig,
        asked: Request,
        continues: bool = True,
    ) -> None:
        self.root = self.settled = Branch(problem, problem.prefill or "")
        self.found = Found()
        self._config, self._sampling, self._asked = config, sampling, asked
        self._method = METHODS[config.method]
        self._is_turn = uses_tools(as_messages(problem.prompt))
        self._stepwise = (
            self._method.stepwise and (continues or self._method.needs_steps) and not self._is_turn
        )

    def run(self) -> Generator[ToSample | ToScore, Any, None]:
        method = self._method.search(self.root, self._config, self._asked.seed)
        with suppress(StopIteration):
            forks = next(method)
            while True:
                self._settle(forks)
                children = yield from self._scored((yield from self._grown(forks)))
                self.found.branches += children
                forks = method.send(children)

    def item(self, branch: Branch) -> Item:
        if not self._is_turn:
            return Item(
                prompt=branch.problem.prompt, steps=list(branch.steps), finished=branch.state == "stop"
            )
        # Never as finished: a run may go on after any message, and calls must compete evenly with words.
        reply = branch.message or Message(role="assistant", content=branch.text)
        prompt, steps = as_run([*as_messages(branch.problem.prompt), reply])
        return Item(prompt=prompt or "", steps=list(steps))

    def with_result(self, branch: Branch, result: Scored | Failed) -> Branch:
        """Of a run's scores only the last counts, since all candidates share the earlier ones."""
        if self._is_turn and isinstance(result, Scored):
            own = {"scores": result.scores[-1:], "reward": result.scores[-1], "first_error": None}
            result = result.model_copy(update=own)
        return branch.scored(result)

    def parent_of(self, branch: Branch) -> Branch:
        return self.found.branches[branch.parent - 1] if branch.parent else self.root

    def lineage(self, branch: Branch) -> list[Branch]:
        """It, and its ancestors back to the root."""
        line = [branch]
        while line[-1].number:
            line.append(self.parent_of(line[-1]))
        return line

    def _grown(self, forks: Sequence[Fork]) -> Generator[ToSample, Any, list[Branch]]:
        growing = grow(forks, self._asked, self._sampling, self._stepwise)
        try:
            requests = next(growing)
            while True:
                requests = growing.send((yield ToSample(requests)))
        except StopIteration as end:
            pairs = [(fork, child) for fork, group in zip(forks, end.value, strict=True) for child in group]
        return [
            replace(child, number=number, parent=fork.parent.number, steps=self._steps(child))
            for number, (fork, child) in enumerate(pairs, len(self.found.branches) + 1)
        ]

    def _steps(self, branch: Branch) -> tuple[str, ...]:
        if self._is_turn:
            return (branch.message.text if branch.message else branch.text,)
        return tuple(split_steps(branch.text, self._sampling.split))

    def _scored(self, children: list[Branch]) -> Generator[ToScore, Any, list[Branch]]:
        items = [self.item(child) for child in children if child.state != "length"]
        results = iter((yield ToScore(items)) if items else ())
        return [
            child if child.state == "length" else self.with_result(child, next(results)) for child in children
        ]

    def _settle(self, forks: Sequence[Fork]) -> None:
        finished = best_first(self.found.ended)[: 1 if self._method.choose is best else None]
        texts = [branch.text for branch in (*finished, *(fork.parent for fork in forks))]
        shared = (one for one in self.lineage(forks[0].parent) if all(t.startswith(one.text) for t in texts))
        self.settled = next(shared)
