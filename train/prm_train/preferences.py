"""Tuning a policy on a file of preferences, with DPO."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prm.errors import InputError
from prm.records import Preference
from prm_kernels import TreePlan
from prm_train.config import DPOConfig
from prm_train.data.store import Store, problem_number
from prm_train.engine.deepspeed_json import settled
from prm_train.engine.dry_run import dry_run
from prm_train.engine.engine import Engine
from prm_train.engine.fit import Check
from prm_train.engine.job import FitSummary, Job
from prm_train.engine.ranks import count_ranks
from prm_train.engine.training import Course, TrainingData, run_course
from prm_train.models.policy import ResponseEncoder, TrainedPolicy, policy_skeleton
from prm_train.objectives.base import Objective
from prm_train.objectives.dpo import DPOObjective
from prm_train.objectives.pairs import Pair

log = logging.getLogger(__name__)


class PreferenceSummary(FitSummary):
    equal_pairs: int = 0  # left out, since they hold no preference


@dataclass(frozen=True)
class PreferenceTuning:
    model: str | Path
    config: DPOConfig
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def train(self, preferences: Iterable[Preference], job: Job) -> PreferenceSummary:
        """Write the tuned policy to `job.out`. The reference is the model as it began."""
        data = self._data(preferences, job.seed)
        return PreferenceSummary(**run_course(self.model, data, self.settled, job))

    def plan(self, preferences: Iterable[Preference], seed: int) -> dict[str, Any]:
        """What `train` would do, found without loading weights."""
        skeleton = policy_skeleton(self.model, self.config)
        return dry_run(
            skeleton, self._data(preferences, seed), self.settled, seed, copies=not self.config.lora
        )

    @property
    def settled(self) -> DPOConfig:
        return settled(self.config, count_ranks(self.config.nproc))

    def _data(self, preferences: Iterable[Preference], seed: int) -> TrainingData:
        def open_course(notes: dict[str, Any], folder: Path) -> Course:
            return Course(
                Store(folder / "pairs.arrow", Pair), notes, partial(_Learner, self.model, self.settled, seed)
            )

        return TrainingData(
            preferences, self._encode, open_course, {"chat_template_kwargs": self.chat_template_kwargs}
        )

    def _encode(self, preferences: Iterable[Preference], folder: Path) -> dict[str, Any]:
        encode, equal = ResponseEncoder(self.model, self.chat_template_kwargs).encode, 0

        def pairs() -> Iterator[tuple[int, Pair]]:
            nonlocal equal
            for number, one in enumerate(preferences, 1):
                segments = encode(one.prompt, [one.chosen, one.rejected], f"The texts of pair {number}")
                if segments[1] == segments[2]:
                    equal += 1
                else:
                    yield problem_number(one.prompt), Pair(segments)

        if not Store.write(folder / "pairs.arrow", Pair, pairs()).index.examples:
            raise InputError(
                "In every pair, `chosen` and `rejected` are the same, so there is nothing to learn."
            )
        if equal:
            log.warning("%d pairs are left out, since their `chosen` and `rejected` are the same.", equal)
        return {"equal_pairs": equal}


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
