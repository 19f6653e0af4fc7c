"""Running a search method on many problems at once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from prm.policies.base import Policy, SamplingConfig
from prm.records import Problem
from prm.scorers.base import StepScorer, Unread, score_with
from prm.scoring import Item
from prm.searching.branches import Branch, grow_one_step, grow_to_end
from prm.searching.config import SearchConfig
from prm.searching.methods import METHODS, best_first
from prm.tasks import task_of
from prm.tasks.verifier import Verifier
from prm.text.steps import split_steps


@dataclass
class Found:
    """What a search of one problem has made."""

    ended: list[Branch] = field(default_factory=list)  # finished, cut off, or not scored
    tokens: int = 0

    def add(self, branches: Sequence[Branch]) -> Self:
        self.ended += [branch for branch in branches if branch.state != "pause" or not branch.score]
        self.tokens += sum(branch.spent for branch in branches)
        return self

    @property
    def cut_off(self) -> int:
        return sum(branch.state == "length" for branch in self.ended)

    @property
    def unscored(self) -> int:
        return sum(not branch.score for branch in self.ended) - self.cut_off


@dataclass
class Searcher:
    policy: Policy
    scorer: StepScorer
    config: SearchConfig
    sampling: SamplingConfig
    model_version: str | None = None
    computed_tokens: int = 0  # by the PRM
    unread: Unread = field(default_factory=Unread)

    def search(self, problems: Sequence[Problem], seeds: Sequence[int]) -> dict[int, list[Found]]:
        """For each of the config's sizes, what was found for each problem."""
        if METHODS[self.config.method].stepwise:
            return {n: self._run(problems, seeds, n) for n in self.config.sizes}
        pools = self._run(problems, seeds, self.config.n)
        return {n: [Found().add(pool.ended[:n]) for pool in pools] for n in self.config.sizes}

    def choose(self, found: Found, verifier: Verifier) -> Branch | None:
        def ballots(ranked: Sequence[Branch]) -> list[str | None]:
            problem = ranked[0].problem
            return verifier.ballots(problem, [task_of(problem).response(one.finished) for one in ranked])

        ranked = best_first(branch for branch in found.ended if branch.score)
        return METHODS[self.config.method].choose(ranked, ballots) if ranked else None

    def _run(self, problems: Sequence[Problem], seeds: Sequence[int], n: int) -> list[Found]:
        method, results = METHODS[self.config.method], [Found() for _ in problems]
        searches = [
            method.search(Branch(p), n, seed, self.config.width)
            for p, seed in zip(problems, seeds, strict=True)
        ]
        wanted = dict(enumerate(map(next, searches)))
        while forks := [fork for own in wanted.values() for fork in own]:
            grown = (
                grow_one_step(self.policy, forks, self.sampling)
                if method.stepwise
                else grow_to_end(self.policy, forks)
            )
            groups, asked, wanted = iter(self._scored(grown)), wanted, {}
            for number, own in asked.items():
                results[number].add(children := [child for _ in own for child in next(groups)])
                with suppress(StopIteration):
                    wanted[number] = searches[number].send(children)
        return results

    def _scored(self, groups: list[list[Branch]]) -> list[list[Branch]]:
        groups = [
            [replace(b, steps=tuple(split_steps(b.text, self.sampling.split))) for b in g] for g in groups
        ]
        usable = [branch for group in groups for branch in group if branch.state != "length"]
        if not usable:
            return groups
        items = [
            Item(prompt=b.problem.prompt, steps=list(b.steps), finished=b.state == "stop") for b in usable
        ]
        scores = score_with(self.scorer, items, self.model_version, self.config.aggregate)
        self.model_version = scores.model_version
        self.computed_tokens += scores.usage.computed_tokens
        self.unread.add(scores)
        results = iter(scores)
        return [[b if b.state == "length" else b.scored(next(results)) for b in g] for g in groups]
