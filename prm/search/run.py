"""Searching many problems, and reporting accuracy against the tokens spent."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np
from pydantic import BaseModel

from prm.data.records import Harmful, Problem, Prompt
from prm.data.steps import split_steps
from prm.evaluation.bootstrap import Interval, intervals
from prm.policies.samples import judge
from prm.progress import progress
from prm.search.methods import Found, Searcher
from prm.settings import derive_seed
from prm.verifiers.base import Verifier

log = logging.getLogger(__name__)

Outcome = Literal["correct", "wrong", "undecided", "cut_off", "unscored"]


class Choice(BaseModel):
    """One problem's result. If no trace both finished and could be scored, it has no `response`."""

    prompt: Prompt
    answer: str | None
    harmful: Harmful = None
    outcome: Outcome
    generated_tokens: int
    response: str | None = None
    steps: list[str] | None = None
    scores: list[float] | None = None
    reward: float | None = None


class Point(BaseModel):
    n: int
    accuracy: float | None  # the share of the problems with an answer whose choice was verified correct
    interval: Interval | None
    generated_tokens: int


class SearchSummary(Point):
    method: str
    problems: int
    outcomes: dict[str, int]
    cut_off_traces: int
    unscored_traces: int
    computed_tokens: int  # that the PRM computed
    model_version: str | None
    curve: list[Point]


def search(
    problems: Sequence[Problem],
    searcher: Searcher,
    verifier: Verifier,
    seed: int,
    keep: Callable[[Choice], None] = lambda _: None,
) -> SearchSummary:
    """`keep` is given each choice as soon as it is made, in the problems' order."""
    config, counts = searcher.config, Counter[str]()
    right: dict[int, list[bool]] = {n: [] for n in config.sizes}
    tokens = dict.fromkeys(config.sizes, 0)
    size = max(1, searcher.sampling.batch_size // config.n)
    with progress("Search", len(problems)) as bar:
        for start in range(0, len(problems), size):
            chunk = problems[start : start + size]
            seeds = [derive_seed(seed, start + number) for number in range(len(chunk))]
            for n, row in searcher.search(chunk, seeds).items():
                for problem, found in zip(chunk, row, strict=True):
                    choice = _choice(problem, found, searcher, verifier)
                    right[n] += [choice.outcome == "correct"] if problem.verifiable else []
                    tokens[n] += found.tokens
                    if n == config.n:
                        counts.update({choice.outcome: 1, "short": found.cut_off, "lost": found.unscored})
                        keep(choice)
            bar.advance(len(chunk))
    if counts["cut_off"]:
        log.warning("%d problems had no finished trace. Raise sampling.max_new_tokens.", counts["cut_off"])
    if counts["unscored"]:
        log.warning("%d problems had no trace that the PRM could score.", counts["unscored"])
    curve = [_point(n, right[n], tokens[n]) for n in config.sizes]
    return SearchSummary(
        **curve[-1].model_dump(),
        method=config.method,
        problems=len(problems),
        outcomes={outcome: counts[outcome] for outcome in get_args(Outcome)},
        cut_off_traces=counts["short"],
        unscored_traces=counts["lost"],
        computed_tokens=searcher.usage.computed_tokens,
        model_version=searcher.model_version,
        curve=curve,
    )


def _choice(problem: Problem, found: Found, searcher: Searcher, verifier: Verifier) -> Choice:
    choice = Choice(
        prompt=problem.prompt,
        answer=problem.answer,
        harmful=problem.harmful,
        outcome="unscored" if found.unscored else "cut_off",
        generated_tokens=found.tokens,
    )
    if (best := searcher.choose(found)) and best.score:
        (choice.outcome,) = judge(verifier, [(problem, best.finished)])
        choice.response, choice.steps = best.text, split_steps(best.text, searcher.sampling.split)
        choice.scores, choice.reward = best.score.scores, best.score.reward
    return choice


def _point(n: int, right: list[bool], tokens: int) -> Point:
    hits = np.array(right, dtype=float)
    spread = intervals(lambda drawn: {"accuracy": drawn @ hits / len(hits)}, len(hits))
    accuracy = float(hits.mean()) if right else None
    return Point(n=n, accuracy=accuracy, interval=spread.get("accuracy"), generated_tokens=tokens)
