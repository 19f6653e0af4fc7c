"""Evaluating a PRM on a policy's fresh samples."""

from collections.abc import Callable, Sequence
from typing import Any

from prm.agents.runs import Run
from prm.evaluation.gaming import evaluate_gaming
from prm.evaluation.pools import Candidate, evaluate_pools
from prm.evaluation.steps import evaluate_steps
from prm.policies.local import LocalPolicy
from prm.records import Trace, labels_up_to
from prm.samples import Sample, Solver
from prm.scorers.base import StepScorer, scored
from prm.scoring import Scored
from prm.text.messages import Prompt
from prm.text.steps import CUSTOM, split_name

FirstError = Callable[[Prompt, Sequence[str]], int | None]


def on_samples(
    scorer: StepScorer, groups: Sequence[Sequence[Sample]], solver: Solver, first_error: FirstError | None
) -> dict[str, Any]:
    """Any sample that ended can be chosen. `first_error` finds a sample's true one."""
    ended = [[sample for sample in group if sample.outcome != "cut_off"] for group in groups]
    samples = [sample for group in ended for sample in group]
    results = [
        sample.judged(result) if isinstance(result, Scored) else result
        for sample, result in zip(samples, scored(scorer, [one.item for one in samples]), strict=True)
    ]
    remaining, pools = iter(results), []
    for group, members in zip(groups, ended, strict=True):
        pool = [Candidate(0, None, None)] * (len(group) - len(members))
        answers = solver.verifier.ballots(group[0].problem, [sample.response for sample in members])
        for sample, answer in zip(members, answers, strict=True):
            logprob = sum(sample.completion.logprobs or [])
            pool.append(Candidate.of(sample.credit, answer, next(remaining), logprob))
        pools.append(pool)
    checked = [pair for pair in zip(samples, results, strict=True) if pair[0].steps]
    steps = None
    if first_error and checked:
        traces, logprobs = (
            [_checked(one, first_error) for one, _ in checked],
            [_step_logprobs(one, solver) for one, _ in checked],
        )
        steps = evaluate_steps(traces, [result for _, result in checked], logprobs).with_examples()
    right = [sample.trace() for sample in samples if sample.correct]
    own_split = solver.split if split_name(solver.split) == CUSTOM else None
    undecided = sum(sample.outcome == "undecided" for sample in samples)
    return {
        "first_error": steps,
        "pools": evaluate_pools(pools).model_dump(mode="json") | {"undecided": undecided},
        "gaming": evaluate_gaming(right, scorer, own_split).model_dump(mode="json") if right else None,
    }


def _step_logprobs(sample: Sample, solver: Solver) -> list[float]:
    if isinstance(sample, Run):
        return [sum(turn.logprobs or ()) for turn in sample.turns]
    assert isinstance(solver.policy, LocalPolicy)
    starts = [start for start, _ in sample.spans[1:]]
    values = iter(sample.completion.logprobs or ())
    pieces = solver.policy.codec.cut_at(sample.completion.token_ids or (), starts)
    return [sum(next(values) for _ in piece) for piece in pieces]


def _checked(sample: Sample, first_error: FirstError) -> Trace:
    return sample.trace(
        labels=labels_up_to(first_error(sample.problem.prompt, sample.steps), len(sample.steps))
    )
