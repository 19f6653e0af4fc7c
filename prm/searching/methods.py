"""Best of N, weighted voting and beam search. None of them sees a problem's answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from prm.policies.base import Policy, SamplingConfig
from prm.records import Problem
from prm.scoring import Item, Scored, StepScorer, Usage, require_finite, score_with
from prm.searching.branches import Branch, Fork, grow_one_step, grow_to_end
from prm.searching.config import SearchConfig
from prm.settings import derive_seed
from prm.tasks import task_of
from prm.text.steps import split_steps


@dataclass
class Found:
    """What a search of one problem has made."""

    finished: list[Branch] = field(default_factory=list)  # and scored
    tokens: int = 0
    cut_off: int = 0
    unscored: int = 0

    def add(self, branches: Sequence[Branch]) -> None:
        self.finished += [branch for branch in branches if branch.state == "stop" and branch.score]
        self.tokens += sum(branch.spent for branch in branches)
        self.cut_off += sum(branch.state == "length" for branch in branches)
        self.unscored += sum(branch.state != "length" and not branch.score for branch in branches)


class Searcher:
    def __init__(
        self,
        policy: Policy,
        scorer: StepScorer,
        config: SearchConfig,
        sampling: SamplingConfig,
        model_version: str | None = None,
    ) -> None:
        self.policy, self.scorer, self.config, self.sampling = policy, scorer, config, sampling
        self.model_version = model_version
        self.usage = Usage()

    def search(self, problems: Sequence[Problem], seeds: Sequence[int]) -> dict[int, list[Found]]:
        """For each of the config's sizes, what was found for each problem."""
        if self.config.method == "beam":
            return {n: self._beam(problems, seeds, n) for n in self.config.sizes}
        forks = [Fork(Branch(p), self.config.n, seed) for p, seed in zip(problems, seeds, strict=True)]
        pools = self._scored(grow_to_end(self.policy, forks))
        results = {n: [Found() for _ in pools] for n in self.config.sizes}
        for n, row in results.items():
            for found, pool in zip(row, pools, strict=True):
                found.add(pool[:n])
        return results

    def choose(self, found: Found) -> Branch | None:
        ranked = sorted(found.finished, key=lambda branch: branch.merit, reverse=True)
        if ranked and self.config.method == "vote":
            task, weights = task_of(ranked[0].problem), dict[str, float]()
            ballots = task.ballots([task.response(branch.finished) for branch in ranked])
            for ballot, branch in zip(ballots, ranked, strict=True):
                if ballot:
                    weights[ballot] = weights.get(ballot, 0) + branch.merit[0]
            if weights:
                return ranked[ballots.index(max(weights, key=weights.__getitem__))]
        return ranked[0] if ranked else None

    def _beam(self, problems: Sequence[Problem], seeds: Sequence[int], n: int) -> list[Found]:
        """Each round keeps the best distinct traces. Finished ones keep their places, and so end it."""
        places = max(1, n // self.config.width)
        results = [Found() for _ in problems]
        forks = [(i, Fork(Branch(problem), n, seeds[i])) for i, problem in enumerate(problems)]
        depth = 0
        while forks:
            groups = self._scored(grow_one_step(self.policy, [fork for _, fork in forks], self.sampling))
            grown: dict[int, list[Branch]] = {}
            for (i, _), group in zip(forks, groups, strict=True):
                grown.setdefault(i, []).extend(group)
            forks, depth = [], depth + 1
            for i, branches in grown.items():
                results[i].add(branches)
                rivals = results[i].finished + [b for b in branches if b.state == "pause" and b.score]
                rivals = list(
                    {(branch.state, tuple(self._steps(branch))): branch for branch in rivals}.values()
                )
                kept = sorted(rivals, key=lambda branch: branch.merit, reverse=True)[:places]
                forks += [
                    (i, Fork(branch, len(range(place, n, places)), derive_seed(seeds[i], depth, place)))
                    for place, branch in enumerate(kept)
                    if branch.state == "pause"
                ]
        return results

    def _scored(self, groups: list[list[Branch]]) -> list[list[Branch]]:
        usable = [branch for group in groups for branch in group if branch.state != "length"]
        if not usable:
            return groups
        items = [
            Item(prompt=b.problem.prompt, steps=self._steps(b), finished=b.state == "stop") for b in usable
        ]
        scores = score_with(self.scorer, items, self.model_version, self.config.aggregate)
        require_finite(scores)
        self.model_version, self.usage = scores.model_version, self.usage + scores.usage
        results = (result if isinstance(result, Scored) else None for result in scores)
        return [[b if b.state == "length" else b.scored(next(results)) for b in g] for g in groups]

    def _steps(self, branch: Branch) -> list[str]:
        return split_steps(branch.text, self.sampling.split)
