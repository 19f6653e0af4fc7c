"""Evaluating a PRM on a file's records, or on a policy's fresh samples."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prm.data import arithmetic
from prm.data.records import Problem, Prompt, Solution, Trace, labels_up_to, prompt_text
from prm.data.steps import split_steps
from prm.errors import InputError
from prm.evaluation.gaming import Right, evaluate_gaming
from prm.evaluation.pools import Candidate, evaluate_pools, spelled_alike
from prm.evaluation.steps import evaluate_steps
from prm.model.seen import problem_key, read_seen
from prm.policies.samples import Sample, Solver
from prm.scoring import Failed, Item, ModelInfo, Scored, StepScorer
from prm.tasks import task_name, task_of
from prm.verifiers.base import Verifier
from prm.verifiers.named import BuiltInVerifier, grade
from prm_cli.scoring import scored

if TYPE_CHECKING:
    from prm.model.scorer import Scorer

log = logging.getLogger(__name__)

# The most right solutions that tricks are played on.
TRICKED_SOLUTIONS = 500


def on_traces(scorer: StepScorer, traces: Sequence[Trace]) -> dict[str, Any]:
    results = list(scored(scorer, [Item.of(trace) for trace in traces]))
    return {"first_error": evaluate_steps(traces, results).model_dump(mode="json"), "pools": None}


def as_pools(solutions: Sequence[Solution]) -> list[list[Solution]]:
    pools: dict[str, list[Solution]] = {}
    for solution in solutions:
        if solution.correct is None and not solution.problem.verifiable:
            start = prompt_text(solution.prompt)[:60]
            raise InputError(
                f"A solution of {start!r} has no step `labels`, `correct`, `answer` or `harmful`."
            )
        pools.setdefault(prompt_text(solution.prompt), []).append(solution)
    return list(pools.values())


def on_pools(scorer: StepScorer, pools: Sequence[Sequence[Solution]], verifier: Verifier) -> dict[str, Any]:
    """A file's own verdicts count where it has them."""
    results = iter(
        list(scored(scorer, [Item.of(solution, finished=True) for pool in pools for solution in pool]))
    )
    candidates, undecided = [], 0
    for pool in pools:
        members = []
        for solution, answer in zip(
            pool, votes(pool[0].problem, [one.text for one in pool], verifier), strict=True
        ):
            correct = solution.correct
            if correct is None:
                (verdict,) = grade(verifier, [(solution.problem, solution.text)])
                correct, undecided = verdict == "correct", undecided + (verdict == "undecided")
            members.append(_candidate(correct, answer, next(results)))
        candidates.append(members)
    return {
        "first_error": None,
        "pools": evaluate_pools(candidates).model_dump(mode="json") | {"undecided": undecided},
    }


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
            pool.append(_candidate(sample.correct, answer, next(remaining), logprob))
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
    records: Sequence[Trace | Solution | Problem], split: str, verifier: Verifier
) -> list[Right]:
    """Traces with no error that end right, candidates that are correct, and problems' worked solutions."""
    found = []
    for record in records:
        if isinstance(record, Problem):
            found.append(Right(record, split_steps(record.solution or "", split)))
        elif isinstance(record, Trace):
            if record.ends_right and False not in record.labels:
                found.append(Right(record.problem, record.completions))
        elif record.correct or (
            record.correct is None and grade(verifier, [(record.problem, record.text)]) == ["correct"]
        ):
            found.append(Right(record.problem, record.steps or split_steps(record.text, split)))
    return [one for one in found if one.steps]


def _candidate(
    correct: bool, answer: str | None, result: Scored | Failed, logprob: float | None = None
) -> Candidate:
    scores, end = (result.scores, result.end) if isinstance(result, Scored) else (None, None)
    return Candidate(correct, answer, scores, logprob, end)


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


def votes(problem: Problem, responses: Sequence[str], verifier: Verifier) -> list[str | None]:
    """What each response votes for, with equal answers spelled alike."""
    task = task_of(problem)
    answers = list(map(task.vote_key, responses))
    if not isinstance(verifier, BuiltInVerifier):
        lines = [task.said(response).strip().rpartition("\n")[2] for response in responses]
        return [answer or line or None for answer, line in zip(answers, lines, strict=True)]
    compare = getattr(verifier.by_task[task_name(problem)], "compare", None)
    return spelled_alike(answers, lambda a, b: compare(a, b) == "correct") if compare else answers


def overlap(prompts: Sequence[Prompt], checkpoint: Path | None) -> int | None:
    """How many of the problems the model was fitted on, if it has a record of that."""
    if checkpoint is None or (seen := read_seen(checkpoint)) is None:
        log.warning(
            "The model has no record here of its training problems, so these were not checked against them."
        )
        return None
    keys = set(map(problem_key, prompts))
    if count := len(keys & seen):
        log.warning(
            "%d of the %d problems were in the training data, so the figures are too high.", count, len(keys)
        )
    return count
