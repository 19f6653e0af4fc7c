"""Fine-tuning a policy on worked solutions."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.policies.base import SamplingConfig
from prm.records import BY_TEACHER, TEACHERS_KEY, Problem, digest
from prm.samples import Solver, accuracy, count_outcomes
from prm.tasks import task_of
from prm.tasks.verifier import VerifierConfig, open_verifier
from prm_train.config import WarmStartConfig
from prm_train.data.store import Store
from prm_train.engine.deepspeed_json import settled
from prm_train.engine.dry_run import dry_run
from prm_train.engine.engine import Engine
from prm_train.engine.fit import Check
from prm_train.engine.job import FitSummary, Job
from prm_train.engine.ranks import count_ranks
from prm_train.engine.training import Course, TrainingData, run_course
from prm_train.models.policy import ResponseEncoder, TrainedPolicy, policy_skeleton
from prm_train.objectives.base import Example, Objective
from prm_train.objectives.sft import SFTObjective

log = logging.getLogger(__name__)


class WarmStartSummary(FitSummary):
    validation_accuracy: float | None = None  # of the weights that were written
    validation_samples: dict[str, int] | None = None


class WarmStart:
    """`validation` decides when `target_accuracy` is reached."""

    def __init__(
        self,
        model: str | Path,
        validation: Sequence[Problem],
        config: WarmStartConfig,
        sampling: SamplingConfig,
        verifier: VerifierConfig | None = None,
    ) -> None:
        if config.target_accuracy and not validation:
            raise InputError("warm_start.target_accuracy needs validation problems: set problems.validation.")
        with open_verifier(verifier):  # a wrong name should not wait for the first check
            pass
        self.model, self.validation, self.sampling, self.verifier = model, validation, sampling, verifier
        self.config = settled(config, count_ranks(config.nproc))

    def train(self, problems: Iterable[Problem], job: Job) -> WarmStartSummary:
        """Write the fine-tuned policy to `job.out`."""
        summary = WarmStartSummary(**run_course(self.model, self._data(problems, job.seed), self.config, job))
        reached, target = summary.validation_accuracy, self.config.target_accuracy
        if target and reached is not None and reached < target:
            counts = ", ".join(
                f"{count} {name}" for name, count in (summary.validation_samples or {}).items()
            )
            log.warning("The target_accuracy of %g was not reached: the samples were %s.", target, counts)
        return summary

    def plan(self, problems: Iterable[Problem], seed: int) -> dict[str, Any]:
        """What `train` would do, found without loading weights."""
        skeleton = policy_skeleton(self.model, self.config)
        return dry_run(
            skeleton, self._data(problems, seed), self.config, seed, copies=bool(self.config.target_accuracy)
        )

    def _data(self, problems: Iterable[Problem], seed: int) -> TrainingData:
        def open_course(notes: dict[str, Any], folder: Path) -> Course:
            learner = partial(_Learner, self, seed, set(notes["teachers"]))
            return Course(Store(folder / "solutions.arrow", Example), {}, learner)

        settings = {"validation": digest(self.validation), **self._stopping_rule()}
        settings |= self.sampling.fingerprint("chat_template_kwargs")
        return TrainingData(problems, self._encode, open_course, settings)

    def _encode(self, problems: Iterable[Problem], folder: Path) -> dict[str, Any]:
        teachers: set[str] = set()
        store = Store.write(folder / "solutions.arrow", Example, self._examples(problems, teachers))
        if not store.index.examples:
            raise InputError("No problem is left to train on. Lower problems.validation.")
        return {"teachers": sorted(teachers)}

    def _stopping_rule(self) -> dict[str, Any]:
        if not self.config.target_accuracy:
            return {}
        return {
            "sampling": self.sampling.model_dump(include={"temperature", "max_new_tokens"}),
            "verifier": (self.verifier or VerifierConfig()).fingerprint(),
        }

    def _examples(self, problems: Iterable[Problem], teachers: set[str]) -> Iterator[tuple[int, Example]]:
        encoder, copies = ResponseEncoder(self.model, self.sampling.chat_template_kwargs), 0
        held_out = set(map(_identity, self.validation))
        for number, problem in enumerate(problems, 1):
            if held_out and _identity(problem) in held_out:
                copies += 1
                continue
            if not problem.solution:
                raise InputError(
                    f"A warm start needs worked solutions, but problem {number} has no `solution`."
                )
            if (problem.labelled_by or "").startswith(BY_TEACHER):
                teachers.add(str(problem.labelled_by).removeprefix(BY_TEACHER))
            segments = encoder.encode(
                problem.prompt, [problem.solution], f"Problem {number} and its solution"
            )
            # A problem's solutions share little, so each is shuffled by itself.
            yield number, Example(segments)
        if copies:
            log.warning("%d rows are copies of validation problems, and are not trained on.", copies)


def _identity(problem: Problem) -> str:
    return task_of(problem).identity(problem)


class _Learner:
    def __init__(self, plan: WarmStart, seed: int, teachers: set[str]) -> None:
        self.plan, self.seed = plan, seed
        sampling = plan.sampling if plan.config.target_accuracy else None
        self.policy = TrainedPolicy(plan.model, plan.config, seed, sampling)
        if teachers:
            config = self.policy.model.config
            setattr(config, TEACHERS_KEY, sorted({*teachers, *getattr(config, TEACHERS_KEY, ())}))
        self.objective: Objective[Any] = SFTObjective(self.policy.backbone)

    def first_check(self, updates: int) -> int:
        return self.plan.config.eval_every if self.plan.config.target_accuracy else updates

    def check(self, engine: Engine[Any]) -> Check:
        plan, target = self.plan, self.plan.config.target_accuracy
        if not target:
            return Check(wait=1)
        self.policy.refresh_sampler(engine)
        with open_verifier(plan.verifier) as verifier:
            solver = Solver(self.policy.sampler, verifier, plan.sampling.split)
            groups = solver.solve(plan.validation, 1, self.seed)
        reached, counts = accuracy(groups), count_outcomes(sample.outcome for (sample,) in groups)
        # Accuracy can jump twenty points in ten updates, so look more often as the target nears.
        wait = math.ceil(plan.config.eval_every * (1 - reached / target))
        found = {"validation_accuracy": reached}
        return Check(
            wait, metrics=found, facts=found | {"validation_samples": counts}, enough=reached >= target
        )

    def save(self, folder: Path, check: Check) -> None:
        self.policy.save(folder)
