"""Tuning a policy on a file of preferences, with DPO."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prm.data.records import Preference
from prm_kernels import TreePlan
from prm_train.config import DPOConfig
from prm_train.course import Course, run_course
from prm_train.deepspeed_json import settled
from prm_train.dry_run import dry_run
from prm_train.engine import Engine
from prm_train.fit import Check
from prm_train.job import FitSummary, Job
from prm_train.objectives.base import Objective
from prm_train.objectives.dpo import DPOObjective
from prm_train.objectives.pairs import Pair
from prm_train.policy import ResponseEncoder, TrainedPolicy, policy_skeleton
from prm_train.ranks import count_ranks
from prm_train.store import Store, problem_number


@dataclass(frozen=True)
class PreferenceTuning:
    model: str | Path
    config: DPOConfig

    def train(self, preferences: Iterable[Preference], job: Job) -> FitSummary:
        """Write the tuned policy to `job.out`. The reference is the model as it began."""
        prepare = partial(self._prepare, preferences, job.seed)
        return FitSummary(**run_course(self.model, prepare, self.settled, job))

    def plan(self, preferences: Iterable[Preference], seed: int) -> dict[str, Any]:
        """What `train` would do, found without loading weights."""
        skeleton = policy_skeleton(self.model, self.config)
        prepare = partial(self._prepare, preferences, seed)
        return dry_run(skeleton, prepare, self.settled, seed, copies=not self.config.lora)

    @property
    def settled(self) -> DPOConfig:
        return settled(self.config, count_ranks(self.config.nproc))

    def _prepare(self, preferences: Iterable[Preference], seed: int, folder: Path) -> Course:
        encode = ResponseEncoder(self.model).encode
        pairs = (
            (
                problem_number(p.prompt),
                Pair(encode(p.prompt, [p.chosen, p.rejected], f"The texts of pair {n}")),
            )
            for n, p in enumerate(preferences, 1)
        )
        store = Store.write(folder / "pairs.arrow", Pair, pairs)
        return Course(store, store.digest(), {}, partial(_Learner, self.model, self.settled, seed))


class _Learner:
    def __init__(self, model: str | Path, config: DPOConfig, seed: int) -> None:
        self.policy = TrainedPolicy(model, config, seed, None, reference=True)
        self.objective: Objective[Any] = DPOObjective(
            self.policy.backbone, self._reference, config.beta, config.lm_loss_weight
        )

    @torch.no_grad()
    def _reference(self, plan: TreePlan, _: Sequence[Pair]) -> list[float]:
        with self.policy.reading(reference=True) as backbone:
            better, worse = backbone(plan, logprobs=True)[1].steps.view(-1, 2).unbind(1)
        return list((better - worse).tolist())

    def first_check(self, updates: int) -> int:
        return updates

    def check(self, engine: Engine[Any]) -> Check:
        return Check(wait=1)

    def save(self, folder: Path, check: Check) -> None:
        self.policy.save(folder)
