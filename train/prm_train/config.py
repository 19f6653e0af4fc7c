"""Settings of training and self-play. Importing this needs no torch."""

from typing import Literal

from pydantic import Field

from prm.labelling.config import LabelConfig
from prm.model.config import HeadConfig, LoraConfig
from prm.settings import Settings


class EngineConfig(Settings):
    lr: float = Field(1e-5, gt=0)
    warmup: float = Field(0.05, ge=0, le=1, description="share of the updates")
    schedule: Literal["constant", "cosine"] = "cosine"
    weight_decay: float = Field(0.0, ge=0)
    clip_norm: float = Field(1.0, gt=0)
    micro_batch_tokens: int = Field(4096, ge=1, description="bounds memory; does not change the update")
    zero: Literal[0, 1, 2, 3] = 0
    lora: LoraConfig | None = None


class FitConfig(EngineConfig):
    """Training on a fixed data set."""

    batch_size: int = Field(32, ge=1, description="traces in one update, over all ranks")
    # Training ends at whichever limit comes first; with neither, after one epoch.
    epochs: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)
    nproc: int = Field(1, ge=1)


class TrainConfig(FitConfig):
    head: HeadConfig | None = Field(None, description="by default the checkpoint's own, or else linear")
    labels: Literal["hard", "soft"] = "hard"
    after_error: bool = Field(False, description="also train on labels after a trace's first error")
    lm_loss_weight: float = Field(1.0, ge=0, description="of the likelihood head, on correct traces")
    validation: float = Field(0.1, ge=0, lt=1, description="share of problems that set the threshold")
    carry_to: str | None = Field(None, description="a file of right solutions, in the style to be scored")


class WarmStartConfig(FitConfig):
    target_accuracy: float | None = Field(None, gt=0, le=1, description="stop once samples are this good")
    check_every: int = Field(25, ge=1)


class RelabelConfig(LabelConfig):
    problems: int = Field(64, ge=1, description="drawn afresh in each round")


class SelfPlayConfig(EngineConfig):
    lr: float = Field(1e-6, gt=0)
    schedule: Literal["constant", "cosine"] = "constant"
    rounds: int = Field(2, ge=1)
    updates: int = Field(50, ge=1, description="policy updates in each round")
    problems: int = Field(8, ge=1, description="groups in each update")
    group_size: int = Field(8, ge=2)
    advantage: Literal["outcome", "blend", "to_go"] = "blend"
    clip_ratio: float = Field(0.2, gt=0)
    label: RelabelConfig = RelabelConfig()
    replay: float = Field(1.0, ge=0, description="earlier traces retrained on, for each new one")
    retrain_steps: int = Field(50, ge=1)
    retrain_lr: float | None = Field(None, gt=0, description="by default `train.lr`")
