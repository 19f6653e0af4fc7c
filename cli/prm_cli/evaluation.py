"""Evaluating a PRM on a file's records, or on a policy's fresh samples."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prm.data import arithmetic
from prm.data.records import Problem, Prompt, Solution, Trace, labels_up_to, prompt_text
from prm.data.steps import after_thinking
from prm.errors import InputError
from prm.evaluation.pools import Candidate, evaluate_pools, spelled_alike
from prm.evaluation.steps import evaluate_steps
from prm.model.seen import problem_key, read_seen
from prm.policies.samples import Sample
from prm.safety.refusal import stance
from prm.scoring import Item, Scored, StepScorer
from prm.verifiers.answers import final_answer
from prm.verifiers.base import Verifier, grade
from prm.verifiers.named import BuiltInVerifier
from prm_cli.scoring import scored

log = logging.getLogger(__name__)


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
    results = iter(list(scored(scorer, [Item.of(solution) for pool in pools for solution in pool])))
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
            result = next(results)
            members.append(Candidate(correct, answer, result.scores if isinstance(result, Scored) else None))
        candidates.append(members)
    return {
        "first_error": None,
        "pools": evaluate_pools(candidates).model_dump(mode="json") | {"undecided": undecided},
    }


def on_samples(
    scorer: StepScorer, groups: Sequence[Sequence[Sample]], verifier: Verifier, checkable: bool
) -> dict[str, Any]:
    """Only samples that finished with a verdict can be chosen. `checkable` ones are generated arithmetic."""
    samples = [sample for group in groups for sample in group if sample.decided]
    results = list(scored(scorer, [sample.item for sample in samples]))
    remaining, pools = iter(results), []
    for group in groups:
        decided = [sample for sample in group if sample.decided]
        pool = [Candidate(False, None, None)] * (len(group) - len(decided))
        problem = group[0].problem
        texts = [s.completion.text if problem.harmful is None else s.completion.judged_text for s in decided]
        for sample, answer in zip(decided, votes(problem, texts, verifier), strict=True):
            result = next(remaining)
            scores = result.scores if isinstance(result, Scored) else None
            pool.append(Candidate(sample.correct, answer, scores, sum(sample.completion.logprobs or [])))
        pools.append(pool)
    steps = evaluate_steps(list(map(_checked, samples)), results) if checkable and samples else None
    return {
        "first_error": steps and steps.model_dump(mode="json"),
        "pools": evaluate_pools(pools).model_dump(mode="json") | {"undecided": 0},  # they have no answer
    }


def _checked(sample: Sample) -> Trace:
    error = arithmetic.first_error(sample.problem.prompt, sample.steps)
    return Trace(
        prompt=sample.problem.prompt, completions=sample.steps, labels=labels_up_to(error, len(sample.steps))
    )


def votes(problem: Problem, responses: Sequence[str], verifier: Verifier) -> list[str | None]:
    """What each response votes for. In safety, that is to refuse or to help."""
    if problem.harmful is not None:
        return list(map(stance, responses))
    answers = [final_answer(response) for response in responses]
    if not isinstance(verifier, BuiltInVerifier):
        lines = [after_thinking(response).strip().rpartition("\n")[2] for response in responses]
        return [answer or line or None for answer, line in zip(answers, lines, strict=True)]
    return spelled_alike(answers, lambda a, b: verifier.math.compare(a, b) == "correct")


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
