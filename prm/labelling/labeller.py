"""Labelling some problems together: sample, roll out where the strategy asks, and ask the reviewer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from prm.errors import PRMError
from prm.labelling import strategies
from prm.labelling.config import LabelConfig, Strategy
from prm.labelling.evidence import Evidence
from prm.labelling.reviewer import Reviewer
from prm.labelling.strategies import Labelling, StepLabels
from prm.labelling.summary import LabelSummary
from prm.labelling.tree_search import tree_search
from prm.policies.base import CHARACTERS_A_TOKEN, Request
from prm.records import Problem, Trace
from prm.samples import Sample, Solver
from prm.settings import derive_seed
from prm.tasks import task_of
from prm.text.steps import split_name

_STRATEGIES: dict[Strategy, strategies.Strategy] = {
    "every_step": strategies.every_step,
    "bisect": strategies.bisect,
    "tree": tree_search,
    "positions": strategies.positions,
    "outcome": strategies.outcome,
}


class NumberedProblem(NamedTuple):
    """One problem. Its labels depend on nothing else but the settings."""

    number: int
    problem: Problem
    solutions: list[Trace] | None = None  # given, in place of sampled ones


class Labelled(BaseModel):
    number: int
    traces: list[Trace] = []
    summary: LabelSummary


@dataclass(eq=False)
class _Job:
    numbered: NumberedProblem
    summary: LabelSummary
    evidence: Evidence
    plan: Labelling
    characters: int  # generated


class Labeller:
    def __init__(
        self, solver: Solver, config: LabelConfig, seed: int, reviewer: Reviewer | None = None
    ) -> None:
        self.solver, self.config, self.seed, self.reviewer = solver, config, seed, reviewer
        self._strategy = _STRATEGIES[config.strategy]
        self._name = "the verifier" if config.strategy == "outcome" else f"rollouts by {config.strategy}"

    def label(
        self, problems: Sequence[NumberedProblem], sampled: Sequence[list[Sample]] = ()
    ) -> list[Labelled]:
        """`sampled` holds each problem's traces, if the policy has written them already."""
        jobs = [self._start(*pair) for pair in zip(problems, sampled or self._samples(problems), strict=True)]
        marks: dict[_Job, list[StepLabels]] = {}
        while len(marks) < len(jobs):
            wanted = []
            for job in (job for job in jobs if job not in marks):
                try:
                    wanted += [(job, prefix, count) for prefix, count in next(job.plan).items()]
                except StopIteration as end:
                    marks[job] = end.value
            self._roll_out(wanted)

        results = [self._finish(job, marks[job]) for job in jobs]
        if self.reviewer:
            self._keep_agreed(self.reviewer, results)
        for result in results:
            result.summary.count_traces(result.traces)
        return results

    def _samples(self, problems: Sequence[NumberedProblem]) -> list[list[Sample]]:
        fresh = [numbered for numbered in problems if numbered.solutions is None]
        requests = [
            Request(t.problem.prompt, n=self.config.samples, seed=derive_seed(self.seed, "traces", t.number))
            for t in fresh
        ]
        sampled = iter(self.solver.sample([numbered.problem for numbered in fresh], requests))
        return [next(sampled) if t.solutions is None else self.solver.adopt(t.solutions) for t in problems]

    def _start(self, numbered: NumberedProblem, samples: list[Sample]) -> _Job:
        solved = any(sample.correct for sample in samples)
        summary = LabelSummary(problems=1, unsolved_problems=not solved)
        self._count(summary, summary.samples, samples)
        room = dict.fromkeys((True, False), self.config.max_per_outcome or len(samples))
        kept = []
        for sample in samples if solved or not self.config.skip_unsolved else []:
            if room[sample.correct] and sample.steps and sample.outcome != "cut_off":
                room[sample.correct] -= 1
                kept.append(sample)
        if kept and numbered.solutions is None and self.config.strategy != "outcome":
            self.solver.require_repeatable(kept[0])
        evidence = Evidence(samples, given=numbered.solutions is not None)
        characters = sum(len(sample.completion.text) for sample in samples if sample.completion.tokens)
        plan = strategies.with_evidence(self._strategy, kept, evidence, self.config)
        return _Job(numbered, summary, evidence, plan, characters)

    def _roll_out(self, wanted: list[tuple[_Job, str, int]]) -> None:
        requests = [
            Request(
                job.numbered.problem.prompt,
                prefix,
                count,
                derive_seed(self.seed, job.numbered.number, prefix, job.evidence[prefix].tried),
            )
            for job, prefix, count in wanted
        ]
        groups = (
            self.solver.sample([job.numbered.problem for job, _, _ in wanted], requests) if wanted else []
        )
        for (job, prefix, _), rollouts in zip(wanted, groups, strict=True):
            self._count(job.summary, job.summary.rollouts, rollouts)
            job.summary.rollout_tokens += sum(rollout.completion.tokens for rollout in rollouts)
            job.characters += sum(len(rollout.completion.text) - len(prefix) for rollout in rollouts)
            # Ids and log-probabilities would be most of the memory, and nothing here reads them.
            job.evidence.add(prefix, (rollout.text_only() for rollout in rollouts))

    def _count(self, summary: LabelSummary, counts: dict[str, int], samples: Sequence[Sample]) -> None:
        for sample in samples:
            if sample.outcome == "cut_off" and self.config.on_cut_off == "raise":
                raise PRMError("A completion was cut off before it ended. Raise sampling.max_new_tokens.")
            counts[sample.outcome] += 1
            summary.generated_tokens += sample.completion.tokens

    def _finish(self, job: _Job, marked: list[StepLabels]) -> Labelled:
        samples = [marks.sample for marks in marked]
        remaining = sum(len(s.completion.text) - len(prefix) for s in samples for prefix in s.prefixes)
        rate = job.summary.generated_tokens / job.characters if job.characters else 1 / CHARACTERS_A_TOKEN
        job.summary.every_step_tokens = round(self.config.rollouts * remaining * rate)
        traces = [
            marks.sample.trace(
                labels=marks.labels,
                values=marks.values if any(value is not None for value in marks.values) else None,
                rollouts=[*(job.evidence[prefix].tried for prefix in marks.sample.prefixes), 0],
                answer_step=marks.sample.answer_step if task_of(job.numbered.problem).long_answer else None,
                correct=marks.sample.correct,
                credit=marks.sample.credit if job.evidence.partial else None,
                split=split_name(self.solver.split) if marks.sample.given is None else "auto",
                labelled_by=self._name,
            )
            for marks in marked
        ]
        return Labelled(number=job.numbered.number, traces=traces, summary=job.summary)

    def _keep_agreed(self, reviewer: Reviewer, results: list[Labelled]) -> None:
        opinions = iter(reviewer.review([trace for result in results for trace in result.traces]))
        name = {"labelled_by": f"model-labelled: {self._name}, and the reviewer {reviewer.name}"}
        for result in results:
            traces, result.traces = result.traces, []
            result.summary.reviewer = dict.fromkeys(("agreed", "disagreed", "undecided"), 0)
            for trace, (opinion, tokens) in zip(traces, opinions, strict=False):
                result.summary.reviewer[opinion] += 1
                result.summary.generated_tokens += tokens
                if opinion == "agreed":
                    result.traces.append(trace.model_copy(update=name))
