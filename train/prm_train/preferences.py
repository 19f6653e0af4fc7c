"""Tuning a policy on a file of preferences, with DPO."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from prm.errors import InputError
from prm.io.rows import Data
from prm.records import Preference
from prm_kernels import TreePlan
from prm_train.config import DPOConfig
from prm_train.data.store import Store, problem_number
from prm_train.engine.job import FitSummary, TrainingPlan
from prm_train.engine.training import EXAMPLES_FILE
from prm_train.models.policy import TrainedPolicy
from prm_train.models.tuning import PolicyTuning
from prm_train.objectives.dpo import DPOObjective
from prm_train.objectives.pairs import Pair
from prm_train.settings import TrainingSettings

log = logging.getLogger(__name__)


class PreferenceSummary(FitSummary):
    equal_pairs: int = 0  # left out, since they hold no preference


def dpo(
    data: Data,
    *,
    model: str | os.PathLike[str] | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    config: TrainingSettings | None = None,
    **settings: Any,
) -> PreferenceSummary | TrainingPlan:
    """Tune a policy on rows of `prompt`, `chosen` and `rejected`. The reference is the model as it began."""
    config = TrainingSettings.of(config, settings, "dpo", "sampling")
    model, reader = config.start_model(model, "policy", config.policy), config.reader(data)
    job = config.job("DPO", out, overwrite, dry_run, model=model, data=data)
    return PreferenceTuning(model, config.dpo or DPOConfig(), config.sampling).run(
        reader.preferences(), job, reader, dry_run
    )


class PreferenceTuning(PolicyTuning[DPOConfig, PreferenceSummary]):
    summary, kind, method = PreferenceSummary, Pair, "DPO"

    def copies(self) -> dict[str, int]:
        return {"references": not self.config.lora}

    def encode(self, records: Iterable[Preference], folder: Path) -> dict[str, Any]:
        encode, equal = self.encoder(), 0

        def pairs() -> Iterator[tuple[int, Pair]]:
            nonlocal equal
            for number, one in enumerate(records, 1):
                segments = encode(one.prompt, [one.chosen, one.rejected], f"The texts of pair {number}")
                if segments[1] == segments[2]:
                    equal += 1
                else:
                    yield problem_number(one.prompt), Pair(segments)

        if not Store.write(folder / EXAMPLES_FILE, Pair, pairs()).index.examples:
            raise InputError(
                "In every pair, `chosen` and `rejected` are the same, so there is nothing to learn."
            )
        if equal:
            log.warning("%d pairs are left out, since their `chosen` and `rejected` are the same.", equal)
        return {"facts": {"equal_pairs": equal}}

    def start(self, notes: dict[str, Any], folder: Path, seed: int) -> None:
        config = self.config
        self.policy = TrainedPolicy(self.model, config, seed, None, reference=True)
        self.objective = DPOObjective(
            self.policy.backbone, self._reference, config.beta, config.lm_loss_weight
        )

    @torch.no_grad()
    def _reference(self, plan: TreePlan, _: Sequence[Pair]) -> list[float]:
        with self.policy.reading(reference=True) as backbone:
            better, worse = backbone(plan, logprobs=True)[1].steps.view(-1, 2).unbind(1)
        return list((better - worse).tolist())
