"""Settings of self-play. Importing this needs no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from prm.labelling.config import LabelConfig
from prm.rl.advantages import ADVANTAGES, Advantage
from prm.settings import MAY_CHANGE, Address, GpuShare, Settings, one_of
from prm_train.config import EngineConfig, TrainConfig

AdvantageName = Annotated[str, one_of(ADVANTAGES)]

# These, and `train`, may change until the run has finished: a mistake in them shows only at a round's end.
RETRAINING = {"label", "replay_ratio", "retrain_updates", "retrain_lr"}


class RelabelConfig(LabelConfig):
    problems: int = Field(64, ge=1, description="sampled afresh in each round")
    share: float = Field(0.5, gt=0, le=1, description="of them that get rollouts, the most disputed first")
    budget: int | None = Field(
        None, ge=1, description="generated tokens in a round, after which no more begin"
    )
    held_out: int = Field(32, ge=1, description="further problems, on which the two PRMs are compared")


class RecoveryConfig(Settings):
    share: float = Field(0.0, ge=0, lt=1, description="of an update's groups, taken from the queue")
    size: int = Field(256, ge=1)
    keep_error: bool = Field(False, description="go on after the bad step, and not in its place")


class PrimeConfig(Settings):
    lr: float | None = Field(None, gt=0, description="of the PRM; by default a quarter of the policy's")
    beta: float | None = Field(None, gt=0, description="by default by the samples' length")


class MonitorConfig(Settings):
    action: Literal["warn", "stop", "ignore"] = "warn"
    window: int = Field(10, ge=2, description="updates that are averaged")
    gap: float = Field(0.2, gt=0, description="by which reward may gain on accuracy")
    growth: float = Field(1.5, gt=1, description="factor by which tokens or steps may change")
    repetition: float = Field(0.2, gt=0, description="by which the share of repeated words may rise")
    unanswered: float = Field(0.05, gt=0, description="by which the share with no answer may rise")


class SelfPlayConfig(EngineConfig):
    lr: float = Field(1e-6, gt=0)
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    rounds: int = Field(2, ge=1)
    updates: int = Field(50, ge=1, description="batches sampled in each round")
    problems: int = Field(8, ge=1, description="groups in each batch")
    group_size: int = Field(8, ge=2)
    on_cut_off: Literal["skip", "wrong"] = "wrong"

    objective: Literal["policy_gradient", "dpo"] = "policy_gradient"
    advantage: AdvantageName = "step"
    answer_advantage: AdvantageName | None = Field(None, description="for the answer; by default `advantage`")
    outcome_weight: float | None = Field(None, ge=0, description="by default 0.5 for step, and else 0")
    passes: int = Field(1, ge=1, description="optimiser steps on each batch")
    clip_ratio: float = Field(0.2, gt=0)
    kl: float = Field(0.01, ge=0, description="weight of the distance from the first policy")
    dpo_beta: float = Field(0.1, gt=0)
    dpo_lm_loss_weight: float = Field(0.2, ge=0, description="weight of the better trace's own loss")
    prime: PrimeConfig = PrimeConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    monitor: Annotated[MonitorConfig, MAY_CHANGE] = MonitorConfig()

    label: RelabelConfig = RelabelConfig()
    replay_ratio: float = Field(1.0, ge=0, description="earlier traces retrained on, for each new one")
    retrain_updates: int = Field(50, ge=0, description="0 freezes the PRM, and labels nothing")
    retrain_lr: float | None = Field(None, gt=0, description="by default `train.lr`")

    workers: Annotated[int | None, MAY_CHANGE] = Field(
        None, ge=0, description="Ray actors that sample, by default on spare GPUs; 0 samples on the ranks"
    )
    cluster: Annotated[Address | None, MAY_CHANGE] = Field(
        None, description="the address of a running Ray, for the workers"
    )
    gpus: Annotated[GpuShare | None, MAY_CHANGE] = Field(
        None, description="for each worker; by default they are shared out"
    )
    sampler_url: Annotated[Address | None, MAY_CHANGE] = Field(
        None, description="the URL of a vLLM server that samples"
    )
    patience_seconds: Annotated[float, MAY_CHANGE] = Field(
        900, ge=0, description="how long the scoring service may be away"
    )
    eval_every: Annotated[int | None, MAY_CHANGE] = Field(
        None, ge=1, description="updates; by default at the end of each round"
    )
    save_minutes: Annotated[float, MAY_CHANGE] = Field(
        10, gt=0, description="between the states that a run can resume from"
    )
    save_every: Annotated[int | None, MAY_CHANGE] = Field(
        None, ge=1, description="and also every so many updates"
    )

    def sharing_ranks(self, training: TrainConfig) -> TrainConfig:
        """The PRM is retrained on the policy's ranks, and by default at its ZeRO stage."""
        if training.deepspeed or "zero" in training.model_fields_set:
            return training
        return training.model_copy(update={"zero": self.zero})

    def without_prm(self) -> Self:
        """For a run that is given none. Settings that ask for one stay, and are refused later."""
        asks = (
            "advantage" in self.model_fields_set or self.answer_advantage or self.outcome_weight is not None
        )
        return self if asks else self.but(advantage="outcome")

    def verdict_weight(self, advantage: Advantage) -> float:
        """Of the `outcome` advantage, beside one from step rewards. With separate rewards they stay apart."""
        if advantage.outcome_weight is None:
            return 0.0
        usual = 0.0 if self.answer_advantage else advantage.outcome_weight
        return usual if self.outcome_weight is None else self.outcome_weight

    def takes_verdict(self, advantage: Advantage) -> bool:
        return advantage.outcome_weight is None or self.verdict_weight(advantage) > 0

    def baseline(self, advantage: str) -> Self:
        """A baseline with this advantage, which shares every other setting that it can."""
        changes: dict[str, Any] = {
            "answer_advantage": None,
            "outcome_weight": None,
            "recovery": RecoveryConfig(),
        }
        if self.monitor.action == "stop" and ADVANTAGES[advantage].reads == "nothing":  # no PRM to game
            changes["monitor"] = self.monitor.but(action="warn")
        objective = "policy_gradient" if advantage == "rft" else self.objective
        return self.model_copy(update=changes | {"advantage": advantage, "objective": objective})

    @property
    def advantages(self) -> list[Advantage]:
        """That of the reasoning, and then any other of the answer."""
        return [ADVANTAGES[name] for name in (self.advantage, self.answer_advantage) if name]

    @property
    def needs_prm(self) -> bool:
        return any(advantage.reads != "nothing" for advantage in self.advantages)

    @property
    def prime_training(self) -> Self | None:
        """The settings of the PRM that learns beside the policy, if there is one."""
        if not self.advantages[0].of_tokens:
            return None
        # A DeepSpeed file's optimiser has one rate for both.
        return self.but(lr=self.prime.lr or (self.lr if self.deepspeed else self.lr / 4))

    @property
    def takes_verdicts(self) -> bool:
        return any(map(self.takes_verdict, self.advantages))

    @property
    def on_ray(self) -> bool:
        return bool(self.workers or self.cluster)

    @property
    def retrains(self) -> bool:
        """Step labels would make a PRM of the outcome model that `last` is for."""
        return self.retrain_updates > 0 and any(advantage.reads == "steps" for advantage in self.advantages)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sampler_url and (self.on_ray or not self.lora):
            raise ValueError("a server takes LoRA adapters, in place of workers: set lora.rank, workers=0")
        if self.outcome_weight is not None and all(one.outcome_weight is None for one in self.advantages):
            raise ValueError(f"{self.advantage} weighs the outcome itself: set outcome_weight=null")
        if self.gpus is not None and not self.on_ray:
            raise ValueError("gpus is each worker's share: set workers")
        if any(one.of_tokens for one in self.advantages) and (
            self.answer_advantage or self.objective == "dpo"
        ):
            raise ValueError("PRIME rewards each token, so it goes with neither dpo nor an answer_advantage")
        if self.answer_advantage and self.objective == "dpo":
            raise ValueError("dpo compares whole traces, so it takes no answer_advantage")
        return self
