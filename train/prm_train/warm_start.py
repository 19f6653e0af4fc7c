"""Fine-tuning a policy on worked solutions."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.rows import Data
from prm.policies.base import SamplingConfig
from prm.records import BY_TEACHER, TEACHERS_KEY, Problem, digest
from prm.samples import accuracy, count_outcomes
from prm.solvers import solver_for
from prm.tasks import identity
from prm.tasks.verifier import Verifier, VerifierConfig
from prm_train.config import WarmStartConfig
from prm_train.data.store import Store
from prm_train.engine.engine import Engine
from prm_train.engine.fit import Check
from prm_train.engine.job import FitSummary, Job, TrainingPlan
from prm_train.engine.training import EXAMPLES_FILE
from prm_train.models.policy import TrainedPolicy
from prm_train.models.tuning import PolicyTuning
from prm_train.objectives.base import Example
from prm_train.objectives.sft import SFTObjective
from prm_train.settings import TrainingSettings

log = logging.getLogger(__name__)


class WarmStartSummary(FitSummary):
    validation_accuracy: float | None = None  # of the weights that were written
    validation_samples: dict[str, int] | None = None


def sft(
    data: Data,
    *,
    validation: Data | int = 0,
    model: str | os.PathLike[str] | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    config: TrainingSettings | None = None,
    **settings: Any,
) -> WarmStartSummary | TrainingPlan:
    """Fine-tune a policy on worked solutions.

    It stops at any `target_accuracy` on `validation`, which is other problems, or so many first rows.
    """
    config = TrainingSettings.of(config, settings, "warm_start", "sampling")
    model, reader = config.start_model(model, "policy", config.policy), config.reader(data)
    job, tuning = (
        config.job("Warm start", out, overwrite, dry_run, model=model, data=data),
        config.warm_start or WarmStartConfig(),
    )
    problems = reader.demonstrations(answered=bool(tuning.target_accuracy))
    held_out = (
        islice(problems, validation) if isinstance(validation, int) else config.reader(validation).problems()
    )
    training = WarmStart(
        model, list(held_out) if tuning.target_accuracy else [], tuning, config.sampling, config.verification
    )
    return training.run(problems, job, reader, dry_run)


class WarmStart(PolicyTuning[WarmStartConfig, WarmStartSummary]):
    """`validation` decides when `target_accuracy` is reached."""

    summary, method = WarmStartSummary, "fine-tuning on worked solutions"

    def __init__(
        self,
        model: str | Path,
        validation: Sequence[Problem],
        config: WarmStartConfig,
        sampling: SamplingConfig,
        verifier: VerifierConfig | None = None,
    ) -> None:
        if config.target_accuracy and not validation:
            raise InputError(
                "warm_start.target_accuracy needs `validation`: in a recipe, set problems.validation."
            )
        super().__init__(model, config, sampling)
        self.validation, self.verifier = validation, verifier or VerifierConfig()

    def copies(self) -> dict[str, int]:
        return {"samplers": bool(self.config.target_accuracy)}

    def train(self, records: Iterable[Problem], job: Job) -> WarmStartSummary:
        summary = super().train(records, job)
        reached, target = summary.validation_accuracy, self.config.target_accuracy
        if target and reached is not None and reached < target:
            counts = ", ".join(
                f"{count} {name}" for name, count in (summary.validation_samples or {}).items()
            )
            log.warning("The target_accuracy of %g was not reached: the samples were %s.", target, counts)
        return summary

    def settings(self) -> dict[str, Any]:
        found = super().settings() | {"validation": digest(self.validation)}
        if self.config.target_accuracy:
            found["sampling"] = self.sampling.fingerprint("temperature", "max_new_tokens")
            found["verifier"] = self.verifier.fingerprint()
        return found

    def encode(self, records: Iterable[Problem], folder: Path) -> dict[str, Any]:
        teachers: set[str] = set()
        if not Store.write(folder / EXAMPLES_FILE, Example, self._examples(records, teachers)).index.examples:
            raise InputError("No problem is left to train on. Lower problems.validation.")
        return {"teachers": sorted(teachers), "facts": {}}

    def _examples(self, problems: Iterable[Problem], teachers: set[str]) -> Iterator[tuple[int, Example]]:
        encode, copies, weighted = self.encoder(), 0, self.config.answer_weight != 1
        held_out = set(map(identity, self.validation))
        for number, problem in enumerate(problems, 1):
            if held_out and identity(problem) in held_out:
                copies += 1
                continue
            if not (problem.solution or problem.turns):
                raise InputError(
                    f"A warm start needs worked solutions, but problem {number} has no `solution`."
                )
            if (problem.labelled_by or "").startswith(BY_TEACHER):
                teachers.add(str(problem.labelled_by).removeprefix(BY_TEACHER))
            what = f"Problem {number} and its solution"
            # A problem's solutions share little, so each is shuffled by itself.
            if problem.turns and weighted:
                raise InputError("warm_start.answer_weight is for traces with reasoning, and not for runs.")
            if problem.turns:
                yield from (
                    (number, Example(one)) for one in encode.turns(problem.prompt, problem.turns, what)
                )
            else:
                yield number, Example(encode.taught(problem, weighted, what))
        if copies:
            log.warning("%d rows are copies of validation problems, and are not trained on.", copies)

    def start(self, notes: dict[str, Any], folder: Path, seed: int) -> None:
        self.seed, sampling = seed, self.sampling if self.config.target_accuracy else None
        self.policy = TrainedPolicy(self.model, self.config, seed, sampling)
        if teachers := notes["teachers"]:
            config = self.policy.model.config
            setattr(config, TEACHERS_KEY, sorted({*teachers, *getattr(config, TEACHERS_KEY, ())}))
        self.objective = SFTObjective(self.policy.backbone, self.config.answer_weight)

    def first_check(self, updates: int) -> int:
        return self.config.eval_every if self.config.target_accuracy else updates

    def check(self, engine: Engine[Any]) -> Check:
        if not (target := self.config.target_accuracy):
            return Check(wait=1)
        self.policy.refresh_sampler(engine)
        with Verifier(self.verifier) as verifier:
            solver = solver_for(self.policy.sampler, verifier, self.sampling)
            groups = solver.solve(self.validation, 1, self.seed, greedy=self.config.greedy)
        reached, counts = accuracy(groups), count_outcomes(sample.outcome for (sample,) in groups)
        # Accuracy can jump twenty points in ten updates, so look more often as the target nears.
        wait = math.ceil(self.config.eval_every * (1 - reached / target))
        found = {"validation_accuracy": reached}
        return Check(
            wait, metrics=found, facts=found | {"validation_samples": counts}, enough=reached >= target
        )
