"""The settings of the four entry points. Importing this needs no torch."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

from prm.errors import InputError, without_keys
from prm.io.readers import data_name
from prm.job import JobSettings
from prm.runtime.resuming import require_outside
from prm.scorers.base import ScorerConfig
from prm.settings import as_name, derive_seed
from prm_train.config import DPOConfig, TrainConfig, WarmStartConfig
from prm_train.engine.job import Job
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.setup import LocalService, Placement, Service, ServiceNeeds

JobKind = Literal["Warm start", "DPO", "Train PRM", "Self-play"]


class TrainingSettings(JobSettings):
    wandb_project: str | None = None
    """Also send training metrics to this wandb project, with the seed, the model and the data as you named
    them."""
    train: TrainConfig = TrainConfig()
    """How a PRM is trained. A probe reads only `model`, `head`, `loss`, `after_error`, `precision`, `budget`,
    `states`, `exclude`, `carry_to`, `max_tokens`, `max_truncated` and `micro_batch_tokens`."""
    warm_start: WarmStartConfig | None = None
    """How a policy is fine-tuned on worked solutions, by `prm train --objective sft` or as the first stage of
    `prm run`. A run skips that stage if the recipe has no such section."""
    dpo: DPOConfig | None = None
    """How a policy is tuned on preference pairs, by `prm train --objective dpo` or by the safety method
    `dpo`."""
    selfplay: SelfPlayConfig | None = None
    """How a policy is trained by reinforcement learning on a PRM's rewards. `prm run` skips that stage if the
    recipe has no such section. Until the run has finished, a rerun may change `label`, `replay_ratio`,
    `retrain_updates` and `retrain_lr`."""

    def job(
        self,
        kind: JobKind,
        out: str | Path | None,
        overwrite: bool = False,
        dry_run: bool = False,
        **given: Any,
    ) -> Job:
        """The kind decides the seed, so a function alone gives what the same stage of a run does."""
        if not (out or dry_run):
            raise InputError("Give `out=DIR`, or `dry_run=True`.")
        if out:
            require_outside(Path(out), *given.values())
        names = {
            key: without_keys(data_name(value))
            for key, value in (given | {"out": out}).items()
            if value is not None
        }
        seed = derive_seed(self.seed, kind)
        return Job(
            kind, Path(out or ""), seed, self.wandb_project, overwrite, given=names | {"seed": self.seed}
        )

    def start_model(self, given: str | os.PathLike[str] | None, key: str, usual: str | None) -> str | Path:
        if not (model := given or usual):
            raise InputError(f"No model is named. Give `model=MODEL`, or `{key}`.")
        return as_name(model)

    @property
    def service(self) -> ScorerConfig:
        """How self-play's PRM is loaded."""
        return self.scorer

    @property
    def service_needs(self) -> ServiceNeeds | None:
        """None if the user has chosen its GPU."""
        device = self.service.device
        return None if ":" in (device or "") else ServiceNeeds(int(device in (None, "cuda")))

    def start_service(
        self, checkpoint: Path, out: Path, placement: Placement
    ) -> AbstractContextManager[Service]:
        """Where self-play gets the rewards of a PRM whose weights it has. A recipe starts Ray Serve here."""
        config = self.scorer
        if placement.service and placement.gpus[1:]:
            config = config.but(device=f"cuda:{placement.gpus.index(placement.service[0])}")
        return nullcontext(Service(partial(LocalService, checkpoint, out, config), out))
