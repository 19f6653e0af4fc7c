"""Evaluating a PRM on a file, on a policy's fresh samples, and on tricks."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prm.errors import InputError
from prm.evaluation.files import evaluate_file, judgeable, votes
from prm.evaluation.gaming import Right, evaluate_gaming
from prm.evaluation.pools import Candidate, evaluate_pools
from prm.evaluation.steps import evaluate_steps
from prm.io.readers import Reader
from prm.io.spool import Record, spooled
from prm.model.folders import find_checkpoint
from prm.model.seen import read_seen
from prm.records import Problem, Solution, Trace, labels_up_to, problem_key, prompt_text
from prm.samples import Sample, Solver
from prm.scoring import ModelInfo, Scored, StepScorer
from prm.settings import is_url
from prm.tasks import arithmetic
from prm.tasks.base import Verifier
from prm.tasks.verifier import grade, open_verifier
from prm.text.steps import split_steps
from prm_cli.scoring import open_scorer, scored
from prm_recipes.recipe import Recipe

if TYPE_CHECKING:
    from prm.scorers.local import Scorer

log = logging.getLogger(__name__)

# The most right solutions that tricks are played on, and how many of a file they are drawn from.
TRICKED_SOLUTIONS, DRAWN_FROM = 500, 20_000


def on_file(reader: Reader, model: str, recipe: Recipe, gaming: bool) -> tuple[dict[str, Any], Path | None]:
    """The figures, and the model's folder unless it is a service."""
    verifying, records = recipe.verification, reader.records()
    first = next(records)  # a wrong file is refused before a model is fetched
    if isinstance(first, Problem) and not gaming:
        raise InputError(
            f"{reader.source} holds only problems. Evaluation needs labelled traces, or candidates."
        )
    folder = None if is_url(model) else find_checkpoint(model, weights=False)
    seen, overlap = read_seen(folder) if folder else None, set[str]()

    def noted(record: Record) -> Record:
        if seen and (key := problem_key(record.prompt)) in seen:
            overlap.add(key)
        return record

    with (
        spooled(map(noted, judgeable(chain([first], records), verifying.check))) as spool,
        open_verifier(verifying) as verifier,
    ):
        info = (scorer := open_scorer(model, recipe)).info()
        if seen is None:
            log.warning("The model has no record here of its training problems, so none are left out.")
        figures: dict[str, Any] = {"first_error": None, "pools": None, "in_training": None}
        if spool.kind is not Problem:
            settings = (
                {"verifier": verifying.fingerprint(), "precision": info.precision}
                if verifying.is_local
                else None
            )
            figures = evaluate_file(spool, scorer, info.model_version, verifier, overlap, settings)
            if any(_flawless(part["pools"]) for part in (figures, figures["in_training"]) if part):
                log.warning(
                    "Every candidate counts as right, so the figures say nothing of the PRM. If the "
                    "reference was read from the model's own answers, name it with --column answer=NAME."
                )
        if gaming:
            right = islice(right_solutions(spool, info.split, verifier), DRAWN_FROM)
            figures["gaming"] = on_tricks(scorer, info, list(right))
    known = None if seen is None else len(overlap)
    return figures | {"model_version": info.model_version, "problems_in_training": known}, folder


def _flawless(pools: dict[str, Any] | None) -> bool:
    return bool(pools and pools["accuracy"]["one_sample"] == 1)


def on_samples(
    scorer: "Scorer", groups: Sequence[Sequence[Sample]], solver: Solver, checkable: bool
) -> dict[str, Any]:
    """Any sample that ended can be chosen. `checkable` ones are generated arithmetic."""
    ended = [[sample for sample in group if sample.outcome != "cut_off"] for group in groups]
    samples = [sample for group in ended for sample in group]
    results = [
        sample.judged(result) if isinstance(result, Scored) else result
        for sample, result in zip(samples, scored(scorer, [one.item for one in samples]), strict=True)
    ]
    remaining, pools = iter(results), []
    for group, members in zip(groups, ended, strict=True):
        pool = [Candidate(False, None, None)] * (len(group) - len(members))
        answers = votes(group[0].problem, [sample.response for sample in members], solver.verifier)
        for sample, answer in zip(members, answers, strict=True):
            logprob = sum(sample.completion.logprobs or [])
            pool.append(Candidate.of(sample.correct, answer, next(remaining), logprob))
        pools.append(pool)
    checked = [pair for pair in zip(samples, results, strict=True) if checkable and pair[0].steps]
    steps = None
    if checked:
        traces, logprobs = (
            [_checked(one) for one, _ in checked],
            [_step_logprobs(one, solver) for one, _ in checked],
        )
        steps = evaluate_steps(traces, [result for _, result in checked], logprobs).model_dump(mode="json")
    right = [Right(sample.problem, sample.steps) for sample in samples if sample.correct]
    undecided = sum(sample.outcome == "undecided" for sample in samples)
    return {
        "first_error": steps,
        "pools": evaluate_pools(pools).model_dump(mode="json") | {"undecided": undecided},
        "gaming": on_tricks(scorer, scorer.info(), right) if right else None,
    }


def on_tricks(scorer: StepScorer, info: ModelInfo, solutions: Sequence[Right]) -> dict[str, Any]:
    distinct = list({(prompt_text(one.problem.prompt), *one.steps): one for one in solutions}.values())
    chosen = random.Random(0).sample(distinct, min(len(distinct), TRICKED_SOLUTIONS))
    return evaluate_gaming(chosen, lambda items: list(scored(scorer, items)), info).model_dump(mode="json")


def right_solutions(
    records: Iterable[Trace | Solution | Problem], split: str, verifier: Verifier
) -> Iterator[Right]:
    """Traces with no error that end right, candidates that are correct, and problems' worked solutions."""
    for record in records:
        if isinstance(record, Problem):
            problem, steps = record, split_steps(record.solution or "", split)
        elif isinstance(record, Trace):
            problem, steps = (
                record.problem,
                record.completions if record.ends_right and False not in record.labels else [],
            )
        elif record.correct or (
            record.correct is None and grade(verifier, [(record.problem, record.text)]) == ["correct"]
        ):
            problem, steps = record.problem, record.steps or split_steps(record.text, split)
        else:
            continue
        if steps:
            yield Right(problem, steps)


def _step_logprobs(sample: Sample, solver: Solver) -> list[float]:
    from prm.policies.local import LocalPolicy

    assert isinstance(solver.policy, LocalPolicy)
    starts = [start for start, _ in sample.spans[1:]]
    values = iter(sample.completion.logprobs or ())
    pieces = solver.policy.codec.cut_at(sample.completion.token_ids or (), starts)
    return [sum(next(values) for _ in piece) for piece in pieces]


def _checked(sample: Sample) -> Trace:
    error = arithmetic.first_error(sample.problem.prompt, sample.steps)
    return Trace(
        prompt=sample.problem.prompt, completions=sample.steps, labels=labels_up_to(error, len(sample.steps))
    )
