"""Searching many problems at once, so that they share the batches of the policy and of the PRM."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from prm.errors import InputError
from prm.policies.base import Policy, Request, SamplingConfig
from prm.records import Problem
from prm.scorers.base import StepScorer, Unread, score_with
from prm.scoring import Item, Scores
from prm.searching.branches import Branch, best_first
from prm.searching.config import SearchConfig
from prm.searching.methods import METHODS
from prm.searching.tree import Found, Search, ToSample, ToScore
from prm.tasks import task_of
from prm.tasks.verifier import Verifier


@dataclass
class Searcher:
    policy: Policy
    scorer: StepScorer
    config: SearchConfig
    sampling: SamplingConfig
    model_version: str | None = None
    computed_tokens: int = 0  # by the PRM
    unread: Unread = field(default_factory=Unread)

    def search(self, problems: Sequence[Problem], seeds: Sequence[int]) -> dict[tuple[str, int], list[Found]]:
        """For each of the config's methods and sizes, what was found for each problem."""
        found, pools = {}, None
        for name in self.config.methods:
            config = self.config.but(method=name)
            for n in self.config.sizes(name):
                if METHODS[name].stepwise:
                    found[name, n] = self._run(problems, seeds, config.but(n=n))
                else:  # these differ only in how they choose, and the first samples serve for a smaller N
                    pools = pools or self._run(problems, seeds, config)
                    found[name, n] = [Found(pool.branches[:n]) for pool in pools]
        return found

    def _run(self, problems: Sequence[Problem], seeds: Sequence[int], config: SearchConfig) -> list[Found]:
        continues = getattr(self.policy, "continues", True)
        try:
            return self._driven(problems, seeds, config, continues)
        except InputError:
            if continues == getattr(self.policy, "continues", True):
                raise
        return self._driven(problems, seeds, config, False)  # the first request showed that it only chats

    def _driven(
        self, problems: Sequence[Problem], seeds: Sequence[int], config: SearchConfig, continues: bool
    ) -> list[Found]:
        searches = [
            Search(problem, config, self.sampling, Request(problem.prompt, seed=seed), continues)
            for problem, seed in zip(problems, seeds, strict=True)
        ]
        needs = {run: next(run) for run in (search.run() for search in searches)}
        while needs:
            asked: dict[Any, Sequence[object]]
            if requests := {run: need.requests for run, need in needs.items() if isinstance(need, ToSample)}:
                asked = dict(requests)
                replies: Any = iter(self.policy.generate([one for own in requests.values() for one in own]))
            else:
                items = {run: need.items for run, need in needs.items() if isinstance(need, ToScore)}
                asked, replies = (
                    dict(items),
                    iter(self.score([one for own in items.values() for one in own])),
                )
            for run, own in asked.items():
                del needs[run]
                with suppress(StopIteration):
                    needs[run] = run.send(list(islice(replies, len(own))))
        return [search.found for search in searches]

    def score(self, items: list[Item]) -> Scores:
        scores = score_with(self.scorer, items, self.model_version, self.config.aggregate)
        self.model_version = scores.model_version
        self.computed_tokens += scores.usage.computed_tokens
        self.unread.add(scores)
        return scores


def choose(found: Found, method: str, verifier: Verifier) -> Branch | None:
    """None if no trace both finished and has a score."""

    def ballots(branches: Sequence[Branch]) -> list[str | None]:
        problem = branches[0].problem
        said = verifier.ballots(problem, [task_of(problem).response(one.finished) for one in branches])
        return [
            json.dumps(one.calls, sort_keys=True) if one.calls else answer
            for one, answer in zip(branches, said, strict=True)
        ]

    ranked = best_first(found.ended)
    return METHODS[method].choose(ranked, ballots) if ranked else None
