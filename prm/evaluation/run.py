"""Evaluating a PRM on labelled traces or on candidates, and comparing two."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import not_
from typing import Any

import numpy as np
from pydantic import Field

from prm.errors import InputError
from prm.evaluation.candidates import Reading, cut_by_user, read_all
from prm.evaluation.gaming import GamingReport, evaluate_gaming
from prm.evaluation.pools import Candidate, PoolFigures, PoolReport
from prm.evaluation.runs import RunFigures, RunReport
from prm.evaluation.steps import EXAMPLES, Example, StepFigures, StepReport
from prm.evaluation.verdict import against, evaluation_verdict
from prm.io.rows import Data
from prm.io.spool import spooled
from prm.job import JobSettings
from prm.model.seen import read_seen
from prm.records import Problem, Trace
from prm.results import Result
from prm.scorers.named import Model, open_scorer, scorer_folder
from prm.scoring import Scored, unread
from prm.stats import Interval, middle
from prm.tasks import ends_right, task_of
from prm.tasks.base import credit_of
from prm.tasks.verifier import Verifier
from prm.text.messages import is_none, problem_key, prompt_text

log = logging.getLogger(__name__)

# Tricks are played on a draw from so many of the data's right solutions.
DRAWN_FROM = 20_000


class Figures(Result):
    first_error: StepReport | None = None  # of labelled traces
    pools: PoolReport | None = None  # of candidates
    runs: RunReport | None = Field(None, exclude_if=is_none)  # of agents' runs with outcomes
    unread: int = Field(0, exclude_if=not_)  # of their `unscored`, those on which a critic gave no verdict
    critiques: list[Example] = Field([], exclude=True, repr=False)  # of some candidates, for a report


class Evaluation(Figures):
    """The figures of held-out problems. Those of problems that the model was trained on stand apart."""

    in_training: Figures | None = None
    gaming: GamingReport | None = Field(None, exclude_if=is_none)
    model_version: str
    problems_in_training: int | None  # None if the model has no record of them
    verdict: list[str] = []
    skipped_rows: int = 0


class Difference(Result):
    value: float
    interval: Interval | None  # 95%, from the same draws of problems for both


class Comparison(Result):
    """Two models on the problems that neither was trained on. A difference is the second less the first."""

    models: list[Evaluation]
    difference: dict[str, Difference]
    verdict: list[str]


def evaluate(
    model: Model | Sequence[Model],
    data: Data,
    *,
    gaming: bool = False,
    config: JobSettings | None = None,
    **settings: Any,
) -> Evaluation | Comparison:
    """First-error figures on labelled traces, or best of N on candidates. A list of two models compares them.

    `gaming` adds what the PRM pays for tricks, made from the data's right solutions.
    """
    config = JobSettings.of(config, settings, "scorer")
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not 0 < len(models) <= 2:
        raise InputError(f"Give one model, or two to compare, and not {len(models)}.")
    records = (reader := config.reader(data)).records()
    first = next(records)  # wrong data is refused before a model is fetched
    if isinstance(first, Problem) and not gaming:
        raise InputError(
            f"There are only problems in {reader.source}. Evaluation needs labelled traces, or candidates. "
            "Make labelled traces with `prm label`."
        )
    seen = [folder and read_seen(folder) for folder in map(scorer_folder, models)]
    overlap = set[str]()

    def key(trace: Trace) -> str:
        if not trace.labels and trace.correct is None:
            if trace.is_run:
                raise InputError(
                    "A run has no outcome, such as `reward` or `correct`, and no `step_labels`. Add one of "
                    "those columns."
                )
            if not trace.problem.verifiable:
                start = prompt_text(trace.prompt)[:60]
                raise InputError(
                    f"A solution of {start!r} has no step `labels`, `correct`, `answer` or `harmful`. Add "
                    "one of those columns, so that the PRM's scores can be checked against it."
                )
            verifier.check(trace.problem)
        if any(seen) and any(problem_key(trace.posed) in keys for keys in seen if keys):
            overlap.add(problem_key(trace.posed))
        return prompt_text(trace.posed)

    traces = (
        one if isinstance(one, Trace) else Trace.of(one, response=one.solution or "", correct=True)
        for one in chain([first], records)
    )
    found = []
    with Verifier(config.verification) as verifier, spooled(cut_by_user(traces, config), key) as spool:
        for one, its in zip(models, seen, strict=True):
            scorer, parts = open_scorer(one, config.scorer), dict[bool, Figures]()
            if isinstance(first, Trace):
                with read_all(spool, one, scorer, verifier, None if first.labels else "min") as groups:
                    parts = _figures(groups, verifier, overlap)
            split = config.own_split or scorer.info().split
            right = (trace.cut(split) for trace in islice(_right(spool, verifier), DRAWN_FROM))
            evaluation = Evaluation(
                **dict(parts.get(False, ())),
                in_training=parts.get(True),
                gaming=evaluate_gaming(right, scorer, config.own_split) if gaming else None,
                model_version=scorer.info().model_version,
                problems_in_training=None if its is None and not overlap else len(overlap),
                skipped_rows=reader.skipped,
            )
            evaluation.verdict = evaluation_verdict(evaluation.model_dump())
            found.append(evaluation)
            del scorer  # before the next is loaded
    if None in seen:  # only now, or it would come before the error for a folder that is no PRM
        log.warning(
            "It is not known which problems the model was trained on, so these figures may include them."
        )
    return found[0] if len(found) == 1 else _compared(*found)


def _figures(
    groups: Iterable[list[Reading]], verifier: Verifier, seen: Collection[str]
) -> dict[bool, Figures]:
    """By whether the problem was seen in training."""
    steps, pools = defaultdict[bool, StepFigures](StepFigures), defaultdict[bool, PoolFigures](PoolFigures)
    runs, critiques, lost = defaultdict[bool, RunFigures](RunFigures), list[Example](), Counter[bool]()
    for group in groups:
        first = group[0].trace
        known = bool(seen) and problem_key(first.posed) in seen
        lost[known] += sum(bool(unread(one.result)) for one in group)
        if first.labels:
            for one in group:
                steps[known].add(one.trace, one.result)
            continue
        critiques += [
            Example.of(trace, result)
            for trace, result, _ in group[:2]
            if isinstance(result, Scored) and (result.critique or trace.is_run) and len(critiques) < EXAMPLES
        ]
        if first.is_run:
            runs[known].add([(one.trace, one.result) for one in group])
            continue
        ballots = verifier.ballots(first.problem, [task_of(first).text(one.trace) for one in group])
        credits = [credit_of(one.verdict or "wrong") for one in group]
        pools[known].add(list(map(Candidate.of, credits, ballots, [one.result for one in group])))
        pools[known].undecided += sum(one.verdict == "undecided" for one in group)
    parts = {known: Figures(pools=one.report(), critiques=critiques) for known, one in pools.items()}
    if any(part.pools and part.pools.accuracy["one_sample"] == 1 for part in parts.values()):
        log.warning(
            "Every candidate counts as right, so the figures say nothing about the PRM. If the model's own "
            "answers were read as the reference, name the column of reference answers with "
            "`columns={'answer': NAME}`."
        )
    parts |= {known: Figures(runs=one.report(), critiques=critiques) for known, one in runs.items()}
    parts |= {known: Figures(first_error=one.report()) for known, one in steps.items()}
    return {known: part.model_copy(update={"unread": lost[known]}) for known, part in parts.items()}


def _right(traces: Iterable[Trace], verifier: Verifier) -> Iterator[Trace]:
    for trace in traces:
        right = ends_right(trace)
        if right is None and not trace.labels:
            right = verifier.grade_traces([trace]) == ["correct"]
        if right and False not in trace.labels:
            yield trace


def _compared(first: Evaluation, second: Evaluation) -> Comparison:
    a, b = (one.first_error or one.pools or one.runs for one in (first, second))
    if not (a and b):
        return Comparison(
            models=[first, second], difference={}, verdict=["There is no held-out figure to compare."]
        )
    before, after = (one.accuracy if isinstance(one, PoolReport) else dict(one) for one in (a, b))
    names = [name for name in before if _COMPARED.fullmatch(name) and None not in (before[name], after[name])]
    # In fewer, even a clean sweep comes by chance more than once in twenty times.
    enough = a.draws and (a.flawed + a.clean if isinstance(a, StepReport) else a.problems) >= 6
    spread = middle({name: np.subtract(b.draws[name], a.draws[name]).tolist() for name in names if enough})
    difference = {
        name: Difference(value=after[name] - before[name], interval=spread.get(name)) for name in names
    }
    verdict = [
        f"By {_IN_VERDICT[name]}, the second model {against(gap.value, 0, gap.interval or (-1, 1))} "
        f"the first: {after[name]:.3f} against {before[name]:.3f}."
        for name, gap in difference.items()
        if name in _IN_VERDICT
    ]
    verdict += [
        f"The {place} model gave no verdict on {one.unread} traces, which count against it."
        for place, one in (("first", first), ("second", second))
        if one.unread
    ]
    return Comparison(models=[first, second], difference=difference, verdict=verdict)


_IN_VERDICT = {"f1": "first-error F1", "auroc": "AUROC", "best_min": "the share of problems solved"}
_COMPARED = re.compile(r"(best_)?f1|\w+_accuracy|auroc|calibration_error|(best|vote)_(min|product|last|mean)")
