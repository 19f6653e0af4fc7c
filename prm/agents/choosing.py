"""Best of N actions at each turn. Only the chosen one is carried out, so an environment need not repeat."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from prm.agents.agent import Agent, turn_seed
from prm.agents.runs import LiveRun, Run, action_of
from prm.policies.base import Completion, Request
from prm.records import Problem
from prm.scorers.base import StepScorer, Unread, score_with
from prm.scoring import Failed, Item, Scored
from prm.text.messages import Message

# For each run and its candidates: the one to take, or None if it cannot go on.
Choose = Callable[[Sequence[tuple[LiveRun, list[Message]]]], list[int | None]]


def act(agent: Agent, problems: Sequence[Problem], seeds: Sequence[int], n: int, choose: Choose) -> list[Run]:
    with agent.live([(problem, "") for problem in problems]) as runs:
        while going := [pair for pair in zip(runs, seeds, strict=True) if pair[0].verdict is None]:
            offers = []
            for (run, _), turns in zip(going, _candidates(agent, going, n), strict=True):
                run.tokens += sum(turn.tokens for turn in turns)
                if whole := [turn for turn in turns if turn.finish_reason == "stop"]:
                    offers.append((run, whole))
                else:
                    run.take(turns[0])
            chosen = choose([(run, list(map(action_of, turns))) for run, turns in offers])
            for (run, turns), place in zip(offers, chosen, strict=True):
                if place is None:
                    run.verdict = "undecided"
                else:
                    run.take(turns[place])
        return [run.ended() for run in runs]


def _candidates(agent: Agent, going: Sequence[tuple[LiveRun, int]], n: int) -> list[list[Completion]]:
    """The first is the greedy action. An unsure policy often has the right one there, and in no sample."""
    greedy = [Request(run.prompt, greedy=True) for run, _ in going]
    sampled = [Request(run.prompt, n=n - 1, seed=turn_seed(seed, run)) for run, seed in going if n > 1]
    groups = agent.policy.generate(greedy + sampled)
    return [list(chain(*groups[place :: len(going)])) for place in range(len(going))]


def most_common(offers: Sequence[tuple[LiveRun, list[Message]]]) -> list[int | None]:
    """The baseline that needs no PRM."""
    texts = [[action.text for action in actions] for _, actions in offers]
    return [own.index(Counter(own).most_common(1)[0][0]) for own in texts]


@dataclass
class BestScored:
    """Chooses the action whose own score is the highest. Earlier turns are the same for all."""

    scorer: StepScorer
    model_version: str | None = None
    computed_tokens: int = 0
    unread: Unread = field(default_factory=Unread)
    # For each run, by the id of its messages: the result of its last choice, or why there was none.
    results: dict[int, Scored | Failed] = field(default_factory=dict)

    def __call__(self, offers: Sequence[tuple[LiveRun, list[Message]]]) -> list[int | None]:
        distinct = [{action.entry: place for place, action in enumerate(actions)} for _, actions in offers]
        items = [
            Item(prompt=run.opening, steps=[*run.messages, actions[place]])
            for (run, actions), places in zip(offers, distinct, strict=True)
            for place in places.values()
        ]
        if not items:
            return []
        scores = score_with(self.scorer, items, self.model_version)
        self.model_version, results, chosen = scores.model_version, iter(scores), []
        self.computed_tokens += scores.usage.computed_tokens
        self.unread.add(scores)
        for (run, _), places in zip(offers, distinct, strict=True):
            own = {place: next(results) for place in places.values()}
            merits = {place: one.scores[-1] for place, one in own.items() if isinstance(one, Scored)}
            chosen.append(best := max(merits, key=merits.__getitem__, default=None))
            self.results[id(run.messages)] = own[min(own) if best is None else best]
        return chosen
