"""Math-Shepherd: a step is as good as the share of continuations from it that end right."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel, Field

from prm.data.records import Problem, Trace, prompt_text
from prm.data.steps import join_steps
from prm.errors import PRMError
from prm.policies.base import Completion, Request
from prm.policies.samples import Outcome, Sample, Solver, count_outcomes
from prm.progress import progress
from prm.settings import Settings, derive_seed

# Problems labelled together: enough to fill the policy's batches.
CHUNK_PROBLEMS = 256

# A prompt, its answer and the steps so far.
_Prefix = tuple[str, str, str]


class LabelConfig(Settings):
    problems: int | None = Field(None, ge=1, description="label only the first so many")
    samples: int = Field(4, ge=1, description="traces sampled for each problem")
    rollouts: int = Field(8, ge=1, description="continuations from each step")
    stop_at_error: bool = True
    skip_unsolved: bool = Field(False, description="drop problems that no sample solves")
    max_per_outcome: int | None = Field(None, ge=1, description="most right, and wrong, traces a problem")
    on_cut_off: Literal["count", "raise"] = "count"


class LabelSummary(BaseModel):
    problems: int = 0
    unsolved_problems: int = 0
    samples: dict[str, int] = count_outcomes([])
    rollouts: dict[str, int] = count_outcomes([])
    generated_tokens: int = 0
    traces: int = 0
    good_steps: int = 0
    bad_steps: int = 0
    unlabelled_steps: int = 0


class Labeller:
    def __init__(self, solver: Solver, config: LabelConfig, seed: int) -> None:
        self.solver = solver
        self.config = config
        self.seed = seed
        self.summary = LabelSummary()

    def label_problems(self, problems: Sequence[Problem]) -> Iterator[Trace]:
        """Sample traces for the problems, and label them."""
        problems = problems[: self.config.problems]
        with progress("Label", len(problems)) as bar:
            for start in range(0, len(problems), CHUNK_PROBLEMS):
                chunk = problems[start : start + CHUNK_PROBLEMS]
                seed = derive_seed(self.seed, "traces", start)
                with progress("samples", len(chunk) * self.config.samples) as inner:
                    groups = self.solver.solve(chunk, self.config.samples, seed, done=inner.advance)
                yield from self._label(groups)
                bar.advance(len(chunk), f"{self.summary.traces} traces")

    def label_samples(self, groups: Sequence[Sequence[Sample]]) -> Iterator[Trace]:
        """Label existing traces, grouped by problem."""
        groups = groups[: self.config.problems]
        with progress("Label", len(groups)) as bar:
            for start in range(0, len(groups), CHUNK_PROBLEMS):
                chunk = groups[start : start + CHUNK_PROBLEMS]
                yield from self._label(chunk)
                bar.advance(len(chunk), f"{self.summary.traces} traces")

    def _label(self, groups: Sequence[Sequence[Sample]]) -> list[Trace]:
        samples = [sample for group in groups for sample in self._select(group)]
        traces = [self._outcome_only(sample) for sample in samples]
        # A trace that ends right is itself a successful rollout from each of its prefixes.
        vouched = {self._prefix(s, i) for s in samples if s.correct for i in range(len(s.steps))}

        # Depth by depth, so that nothing is spent on what follows a trace's first error.
        active = list(zip(samples, traces, strict=True))
        step = 0
        while active := [(sample, trace) for sample, trace in active if step < len(sample.steps) - 1]:
            counts = self._roll_out({self._prefix(sample, step): sample.problem for sample, _ in active})
            for sample, trace in active:
                prefix = self._prefix(sample, step)
                self._set_step(trace, step, *counts[prefix], prefix in vouched)
            if self.config.stop_at_error:
                for _, trace in active:
                    if trace.labels[step] is False:
                        assert trace.values
                        trace.labels[-1] = trace.values[-1] = None
                active = [(sample, trace) for sample, trace in active if trace.labels[step] is not False]
            step += 1

        labels = [label for trace in traces for label in trace.labels]
        self.summary.traces += len(traces)
        self.summary.good_steps += labels.count(True)
        self.summary.bad_steps += labels.count(False)
        self.summary.unlabelled_steps += labels.count(None)
        return traces

    def _select(self, group: Sequence[Sample]) -> list[Sample]:
        for sample in group:
            self._count(self.summary.samples, sample.outcome, sample.completion)
        right = [sample for sample in group if sample.outcome == "correct"]
        wrong = [sample for sample in group if sample.outcome == "wrong"]
        self.summary.problems += 1
        self.summary.unsolved_problems += not right
        if self.config.skip_unsolved and not right:
            return []
        return right[: self.config.max_per_outcome] + wrong[: self.config.max_per_outcome]

    def _outcome_only(self, sample: Sample) -> Trace:
        """The last step needs no rollout: the verifier has judged it."""
        earlier = [None] * (len(sample.steps) - 1)
        return Trace(
            prompt=sample.problem.prompt,
            completions=sample.steps,
            labels=[*earlier, sample.correct],
            values=[*earlier, float(sample.correct)],
            rollouts=[0] * len(sample.steps),
            answer=sample.problem.answer,
            correct=sample.correct,
            split=self.solver.split,
            labelled_by="math-shepherd",
        )

    def _prefix(self, sample: Sample, step: int) -> _Prefix:
        steps = join_steps(sample.steps[: step + 1], self.solver.split)
        return prompt_text(sample.problem.prompt), sample.problem.answer, steps

    def _roll_out(self, prefixes: dict[_Prefix, Problem]) -> dict[_Prefix, tuple[int, int]]:
        """For each prefix, how many rollouts ended right and how many were decided."""
        requests = [
            Request(problem.prompt, prefix[2], self.config.rollouts, derive_seed(self.seed, prefix))
            for prefix, problem in prefixes.items()
        ]
        with progress("rollouts", len(requests) * self.config.rollouts) as bar:
            groups = self.solver.policy.generate(requests, bar.advance)
        counts = {}
        for (prefix, problem), completions in zip(prefixes.items(), groups, strict=True):
            outcomes = [self.solver.judge(problem, completion, prefix[2]) for completion in completions]
            for outcome, completion in zip(outcomes, completions, strict=True):
                self._count(self.summary.rollouts, outcome, completion)
            counts[prefix] = outcomes.count("correct"), outcomes.count("correct") + outcomes.count("wrong")
        return counts

    def _set_step(self, trace: Trace, step: int, right: int, decided: int, vouched: bool) -> None:
        assert trace.values and trace.rollouts
        trace.rollouts[step] = decided
        # With most rollouts cut off or undecided, finding no right one is no evidence against the step.
        if right or 2 * decided >= self.config.rollouts:
            trace.labels[step], trace.values[step] = right > 0, right / decided
        if vouched and not right:
            # Count the trace that ended right as one more rollout, or the soft label would deny the hard one.
            trace.labels[step], trace.values[step], trace.rollouts[step] = (
                True,
                1 / (decided + 1),
                decided + 1,
            )

    def _count(self, counts: dict[str, int], outcome: Outcome, completion: Completion) -> None:
        if outcome == "cut_off" and self.config.on_cut_off == "raise":
            raise PRMError("A completion was cut off before it ended. Raise sampling.max_new_tokens.")
        counts[outcome] += 1
        self.summary.generated_tokens += len(completion.token_ids or ())
