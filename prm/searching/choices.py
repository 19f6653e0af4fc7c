"""What a search gives for one problem: the solution that it chose, or the run that its actions made."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from prm.agents.agent import Agent
from prm.agents.choosing import Acted, act, by_count, by_score
from prm.errors import InputError
from prm.records import Problem, Trace
from prm.samples import judge
from prm.scoring import Failed, Scored, unread
from prm.searching.searcher import Searcher, choose
from prm.searching.tree import Found
from prm.tasks.base import outcome_of
from prm.tasks.verifier import Verifier
from prm.text.messages import Note

# The others would go back to an earlier turn, or compare final answers.
FOR_ACTIONS = "adaptive", "best_of_n", "majority"

ChoiceOutcome = Literal["correct", "wrong", "undecided", "cut_off", "unscored", "unread"]


class Choice(Trace):
    """One problem's result. If no trace both finished and could be scored, it has no `response`."""

    outcome: ChoiceOutcome
    generated_tokens: int
    scores: list[float] | None = None
    reward: float | None = None
    critique: Note = None  # a critic's reasoning

    def _own_row(self, **dump: Any) -> dict[str, Any]:
        row = {"response": None, "steps": None} | super()._own_row(**dump)
        return {name: row[name] for name in ("prompt", *row) if name != "correct"}


class Chosen(NamedTuple):
    choice: Choice
    cut_off: int  # traces
    unscored: int


def require_for_actions(methods: Sequence[str]) -> None:
    if others := [method for method in methods if method not in FOR_ACTIONS]:
        raise InputError(
            f"The method `{others[0]}` cannot choose an agent's actions. Use one of {', '.join(FOR_ACTIONS)}."
        )


def choices(
    problems: Sequence[Problem], seeds: Sequence[int], searcher: Searcher, verifier: Verifier
) -> Iterator[tuple[str, int, list[Chosen]]]:
    """For each of the searcher's methods and sizes."""
    if not verifier.environment:
        for (method, n), row in searcher.search(problems, seeds).items():
            pairs = zip(problems, row, strict=True)
            yield (
                method,
                n,
                [Chosen(_choice(p, f, method, verifier), f.cut_off, f.unscored) for p, f in pairs],
            )
        return
    config, sampling = searcher.config, searcher.sampling
    agent = Agent(searcher.policy, verifier, sampling.split, sampling.max_turns)
    for method in config.methods:
        rate = by_count if method == "majority" else by_score(searcher.score)
        for n in config.sizes(method, in_turns=True):
            played = act(agent, problems, seeds, n, rate, config.sure if method == "adaptive" else None)
            whole = [one.run.item for one in played if one.run.steps and not one.failed]
            results = iter(searcher.score(whole) if whole else ())
            yield method, n, [_of_run(one, results) for one in played]


def _choice(problem: Problem, found: Found, method: str, verifier: Verifier) -> Choice:
    if not ((best := choose(found, method, verifier)) and best.score):
        unread = any(branch.unread for branch in found.ended)
        outcome = "unread" if unread else "unscored" if found.unscored else "cut_off"
        return Choice.of(problem, outcome=outcome, generated_tokens=found.tokens)
    (verdict,) = judge(verifier, [(problem, best.finished)])
    return Choice.of(
        problem,
        response=best.text,
        segments=best.steps,
        outcome=outcome_of(verdict),
        credit=None if isinstance(verdict, str) else verdict,
        generated_tokens=found.tokens,
        scores=best.score.scores,
        reward=best.score.reward,
        critique=best.score.critique,
    )


def _of_run(acted: Acted, results: Iterator[Scored | Failed]) -> Chosen:
    run, known = acted.run, dict[str, Any]()
    if acted.failed:
        known["outcome"] = "unread" if any(map(unread, acted.failed)) else "unscored"
    else:
        known |= {"outcome": run.outcome, "credit": None if isinstance(run.verdict, str) else run.verdict}
        if run.steps and isinstance(result := next(results), Scored):
            known |= {"scores": result.scores, "reward": result.reward, "critique": result.critique}
    choice = Choice.of(
        run.problem,
        prompt=list(run.opening),
        segments=list(run.messages),
        generated_tokens=run.completion.tokens,
        **known,
    )
    return Chosen(choice, run.outcome == "cut_off", bool(acted.failed))
