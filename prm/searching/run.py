"""Searching many problems, and reporting accuracy against the tokens spent."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from pydantic import BaseModel

from prm.errors import PRMError
from prm.records import Harmful, Problem, Prompt, digest
from prm.runtime.journal import Journal, open_journal
from prm.runtime.progress import progress
from prm.runtime.resuming import scratch
from prm.samples import judge
from prm.searching.methods import Found, Searcher
from prm.settings import derive_seed
from prm.stats import Interval, intervals
from prm.tasks.base import Verifier
from prm.text.steps import split_steps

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
    contents: dict[str, Any] | None = None,
    out: Path | None = None,
) -> SearchSummary:
    """Goes on where the same search stopped. `out` gets each problem's `Choice`, in their order.

    `contents` tells the policy, the PRM and the verifier from others. With no `contents` or `out`,
    nothing is kept.
    """
    config = searcher.config
    settings = (contents or {}) | {
        "problems": digest(problems),
        "search": config.fingerprint(),
        "sampling": searcher.sampling.fingerprint(),
        "seed": seed,
    }
    with ExitStack() as stack:
        out = out or stack.enter_context(scratch(contents and settings)) / "choices.jsonl"
        journal = stack.enter_context(open_journal(out, settings, keep=False))
        counts = _search(problems, searcher, verifier, seed, journal)
    if counts["unscored"] == len(problems):
        raise PRMError("The PRM could score no trace. Each was empty, or longer than its context.")
    if counts["cut_off"]:
        log.warning("%d problems had no finished trace. Raise sampling.max_new_tokens.", counts["cut_off"])
    if counts["unscored"]:
        log.warning("%d problems had no trace that the PRM could score.", counts["unscored"])
    answered = sum(problem.verifiable for problem in problems)
    curve = [_point(n, counts[f"right {n}"], answered, counts[f"tokens {n}"]) for n in config.sizes]
    return SearchSummary(
        **curve[-1].model_dump(),
        method=config.method,
        problems=len(problems),
        outcomes={outcome: counts[outcome] for outcome in get_args(Outcome)},
        cut_off_traces=counts["cut off traces"],
        unscored_traces=counts["unscored traces"],
        computed_tokens=counts["computed tokens"],
        model_version=searcher.model_version,
        curve=curve,
    )


def _search(
    problems: Sequence[Problem], searcher: Searcher, verifier: Verifier, seed: int, journal: Journal
) -> Counter[str]:
    config, counts = searcher.config, Counter[str](journal.summary)
    size, computed = max(1, searcher.sampling.batch_size // config.n), counts["computed tokens"]
    if journal.finished:
        log.warning("Going on after problem %d of %d.", journal.finished, len(problems))
    with progress("Search", len(problems)) as bar:
        bar.advance(journal.finished)
        for start in range(journal.finished, len(problems), size):
            chunk, lines = problems[start : start + size], {}
            seeds = [derive_seed(seed, start + number) for number in range(len(chunk))]
            for n, row in searcher.search(chunk, seeds).items():
                for number, (problem, found) in enumerate(zip(chunk, row, strict=True), start):
                    choice = _choice(problem, found, searcher, verifier)
                    counts.update(
                        {f"right {n}": int(choice.outcome == "correct"), f"tokens {n}": found.tokens}
                    )
                    if n == config.n:
                        lost = {"cut off traces": found.cut_off, "unscored traces": found.unscored}
                        counts.update({choice.outcome: 1, **lost})
                        lines[number] = [choice.model_dump_json()]
            counts["computed tokens"] = computed + searcher.usage.computed_tokens
            journal.add(lines, dict(counts))
            bar.advance(len(chunk))
    return counts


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


def _point(n: int, right: int, answered: int, tokens: int) -> Point:
    hits = (np.arange(answered) < right).astype(float)
    spread = intervals(lambda drawn: {"accuracy": drawn @ hits / len(hits)}, len(hits))
    accuracy = float(hits.mean()) if answered else None
    return Point(n=n, accuracy=accuracy, interval=spread.get("accuracy"), generated_tokens=tokens)
