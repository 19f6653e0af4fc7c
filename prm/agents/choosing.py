"""Best of N actions at each turn. Only the chosen one is carried out, so an environment need not repeat."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prm.agents.agent import Agent, turn_seed
from prm.agents.runs import LiveRun, Run, action_of
from prm.policies.base import Completion, Request
from prm.records import Problem
from prm.scoring import Failed, Item, Scored, Scores

# An action's merit, or why it has none.
Merit = float | Failed
# For each run and its candidates, their merits.
Rate = Callable[[Sequence[tuple[LiveRun, list[Completion]]]], list[list[Merit]]]


@dataclass(frozen=True)
class Acted:
    run: Run
    failed: Sequence[Failed] = ()  # if it was given up, because none of a turn's actions had a merit


def act(
    agent: Agent,
    problems: Sequence[Problem],
    seeds: Sequence[int],
    n: int,
    rate: Rate,
    sure: float | None = None,
) -> list[Acted]:
    """The first candidate is the greedy action. If its merit reaches `sure`, no other is sampled.

    An unsure policy often has the right action there, and in none of its samples.
    """
    with agent.live([(problem, "") for problem in problems]) as runs:
        failures = dict[LiveRun, list[Failed]]()
        pairs = list(zip(runs, seeds, strict=True))
        while going := {run: turn_seed(seed, run) for run, seed in pairs if run.verdict is None}:
            first = _written(agent, {run: Request(run.prompt, seed=going[run], greedy=True) for run in going})
            known = _rated(first, rate) if sure else {}
            doubted = [run for run in going if not (sure and _best(known[run])[0] >= sure)]
            more = _written(
                agent,
                {run: Request(run.prompt, n=n - 1, seed=going[run]) for run in doubted if n > 1},
            )
            known |= _rated({run: first[run] + more.get(run, []) for run in doubted}, rate)
            for run, rated in known.items():
                if turn := _best(rated)[1] if rated else first[run][0]:
                    run.take(turn)
                else:
                    run.verdict, failures[run] = "undecided", [m for m, _ in rated if isinstance(m, Failed)]
        return [Acted(run.ended(), failures.get(run, ())) for run in runs]


def _written(agent: Agent, requests: dict[LiveRun, Request]) -> dict[LiveRun, list[Completion]]:
    written = dict(zip(requests, agent.policy.generate(list(requests.values())), strict=True))
    for run, turns in written.items():
        run.tokens += sum(turn.tokens for turn in turns)
    return written


def _rated(
    offers: dict[LiveRun, list[Completion]], rate: Rate
) -> dict[LiveRun, list[tuple[Merit, Completion]]]:
    """A turn that did not end is left out."""
    whole = [(run, [turn for turn in turns if turn.finish_reason == "stop"]) for run, turns in offers.items()]
    return {
        run: list(zip(merits, turns, strict=True))
        for (run, turns), merits in zip(whole, rate(whole), strict=True)
    }


def _best(rated: Sequence[tuple[Merit, Completion]]) -> tuple[float, Completion | None]:
    scored = [(merit, turn) for merit, turn in rated if not isinstance(merit, Failed)]
    return max(scored, key=lambda pair: pair[0], default=(0.0, None))


def by_count(offers: Sequence[tuple[LiveRun, list[Completion]]]) -> list[list[Merit]]:
    """The baseline that needs no PRM."""
    entries = [[action_of(turn).entry for turn in turns] for _, turns in offers]
    return [[counts[entry] for entry in own] for own in entries for counts in [Counter(own)]]


def by_score(score: Callable[[list[Item]], Scores]) -> Rate:
    """An action's merit is its own score, since the earlier turns are the same for all."""

    def rate(offers: Sequence[tuple[LiveRun, list[Completion]]]) -> list[list[Merit]]:
        actions = [(run, list(map(action_of, turns))) for run, turns in offers]
        items = {
            (run, action.entry): Item(prompt=run.opening, steps=[*run.messages, action])
            for run, own in actions
            for action in own
        }
        results = zip(items, score(list(items.values())) if items else (), strict=True)
        merits: dict[object, Merit] = {
            key: one.scores[-1] if isinstance(one, Scored) else one for key, one in results
        }
        return [[merits[run, action.entry] for action in own] for run, own in actions]

    return rate
