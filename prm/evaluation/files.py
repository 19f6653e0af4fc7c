"""Evaluating a PRM on a file's records, of any number. It goes on after a stop."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from prm.errors import InputError
from prm.evaluation.pools import Candidate, PoolFigures
from prm.evaluation.steps import StepFigures
from prm.io.spool import Record, Spool
from prm.records import Problem, Solution, Trace, problem_key, prompt_text
from prm.runtime.journal import kept_lines
from prm.runtime.progress import progress
from prm.scoring import Failed, Item, Scored, StepScorer, chunked, require_finite, score_with
from prm.tasks import task_of
from prm.tasks.base import Verdict, Verifier
from prm.tasks.verifier import BuiltInVerifier, grade


class _Reading(BaseModel):
    """What it cost work to learn of one record."""

    result: Scored | Failed
    verdict: Verdict | None = None  # of a candidate whose file does not say


def evaluate_file(
    spool: Spool,
    scorer: StepScorer,
    version: str,
    verifier: Verifier,
    seen: Collection[str],
    settings: dict[str, Any] | None,
) -> dict[str, Any]:
    """The figures of held-out problems; and apart, under `in_training`, those of the problems in `seen`.

    `settings` are what else decides the readings; see `scratch`.
    """

    def read(records: Sequence[Any]) -> Iterator[str]:
        candidates = spool.kind is Solution
        results = score_with(scorer, [Item.of(record, finished=candidates) for record in records], version)
        require_finite(results)
        asked = [candidates and record.correct is None for record in records]
        pairs = [(one.problem, one.text) for one, ask in zip(records, asked, strict=True) if ask]
        verdicts = iter(grade(verifier, pairs))
        for result, ask in zip(results, asked, strict=True):
            yield _Reading(result=result, verdict=next(verdicts) if ask else None).model_dump_json()

    key = settings and settings | {"data": spool.digest, "model": version}
    parts: dict[bool, Any] = {}  # by whether the problem was seen
    undecided = Counter[bool]()
    with (
        progress("Score", len(spool)) as bar,
        kept_lines(key, chunked(spool), read, lambda records: bar.advance(len(records))) as lines,
    ):
        rows: Iterable[tuple[Any, _Reading]] = zip(
            spool, map(_Reading.model_validate_json, lines), strict=True
        )
        for _, group in groupby(rows, lambda row: prompt_text(row[0].prompt)):
            if spool.kind is Trace:
                for trace, reading in group:
                    known = bool(seen) and problem_key(trace.prompt) in seen
                    (parts.get(known) or parts.setdefault(known, StepFigures())).add(trace, reading.result)
            else:
                pool = list(group)
                known = problem_key(pool[0][0].prompt) in seen
                parts.setdefault(known, PoolFigures()).add(_candidates(pool, verifier))
                undecided[known] += sum(reading.verdict == "undecided" for _, reading in pool)

        def figures(known: bool) -> dict[str, Any]:
            report = parts[known].report().model_dump(mode="json") if known in parts else None
            if spool.kind is Trace:
                return {"first_error": report, "pools": None}
            return {"first_error": None, "pools": report and report | {"undecided": undecided[known]}}

        return figures(False) | {"in_training": figures(True) if True in parts else None}


def judgeable(records: Iterable[Record], check: Callable[[Problem], None]) -> Iterator[Record]:
    """The records, but for an error at the first candidate that nothing can call right or wrong."""
    for record in records:
        if isinstance(record, Solution) and record.correct is None:
            if not record.problem.verifiable:
                start = prompt_text(record.prompt)[:60]
                raise InputError(
                    f"A solution of {start!r} has no step `labels`, `correct`, `answer` or `harmful`."
                )
            check(record.problem)
        yield record


def votes(problem: Problem, responses: Sequence[str], verifier: Verifier) -> list[str | None]:
    """What each response votes for, with equal answers spelled alike."""
    task = task_of(problem)
    answers = task.ballots(responses)
    if isinstance(verifier, BuiltInVerifier):
        return answers
    lines = [task.said(response).strip().rpartition("\n")[2] for response in responses]
    return [answer or line or None for answer, line in zip(answers, lines, strict=True)]


def _candidates(pool: Sequence[tuple[Solution, _Reading]], verifier: Verifier) -> list[Candidate]:
    answers = votes(pool[0][0].problem, [solution.text for solution, _ in pool], verifier)
    return [
        Candidate.of(bool(solution.correct) or reading.verdict == "correct", answer, reading.result)
        for (solution, reading), answer in zip(pool, answers, strict=True)
    ]
