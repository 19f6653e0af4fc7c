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
    problems: int = Field(64, ge=1)
    """How many problems the new policy is sampled on at the end of each round."""
    share: float = Field(0.5, gt=0, le=1)
    """The share of those problems that gets rollouts. The problems on which the PRM and the verifier differ
    most come first."""
    budget: int | None = Field(None, ge=1)
    """Start no more problems in a round once this many tokens have been generated. The held-out problems are
    still labelled. By default there is no limit."""
    held_out: int = Field(32, ge=1)
    """How many further problems are labelled, to compare the retrained PRM with the old one."""


class RecoveryConfig(Settings):
    share: float = Field(0.0, ge=0, lt=1)
    """The share of an update's groups that start from a queued prefix, with no loss on the prefix. Above 0,
    it is at least one group. 0 turns recovery off."""
    size: int = Field(256, ge=1)
    """The most prefixes that the queue holds."""
    keep_error: bool = False
    """Keep the bad step in the prefix, so that the policy goes on after it instead of replacing it. A safety
    trace is never cut inside its answer."""


class PrimeConfig(Settings):
    lr: float | None = Field(None, gt=0)
    """The PRM's learning rate. By default it is a quarter of the policy's, or with a DeepSpeed file the same
    as the policy's."""
    beta: float | None = Field(None, gt=0)
    """The factor that turns a log-probability ratio into a reward. By default it is 25 divided by a sample's
    mean number of tokens, and at most 0.3."""


class MonitorConfig(Settings):
    action: Literal["warn", "stop", "ignore"] = "warn"
    """What an alarm does. `warn` logs it, and `stop` saves the state and exits 1. Alarms are also in the
    summary and the report."""
    window: int = Field(10, ge=2)
    """How many updates are averaged and compared with the earlier ones. With retraining, it is at most half a
    round."""
    gap: float = Field(0.2, gt=0)
    """Raise an alarm if the mean reward rises by this much more than the accuracy does."""
    growth: float = Field(1.5, gt=1)
    """Raise an alarm if the tokens or steps of a sample grow or shrink by this factor, while the reward rises
    or across a swap of the PRM."""
    repetition: float = Field(0.2, gt=0)
    """Raise an alarm if the share of repeated four-word phrases rises by this much."""
    unanswered: float = Field(0.05, gt=0)
    """Raise an alarm if the share of samples with no answer rises by this much."""


class SelfPlayConfig(EngineConfig):
    lr: float = Field(1e-6, gt=0)
    """The policy's peak learning rate, for AdamW."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """How the learning rate moves after the warm-up. `cosine` ends at a tenth of `lr`, and `linear` at zero.
    """
    rounds: int = Field(2, ge=1)
    """How many rounds to play. Each round updates the policy, and then retrains the PRM on the new policy's
    traces."""
    updates: int = Field(50, ge=1)
    """How many updates each round makes. Every update samples a fresh batch."""
    problems: int = Field(8, ge=1)
    """How many problems are in one batch. Each gets a group of samples."""
    group_size: int = Field(8, ge=2)
    """How many samples are drawn for each problem, and compared with each other."""
    on_cut_off: Literal["skip", "wrong"] = "wrong"
    """What to do with a sample that the token limit cut off. `wrong` counts it as wrong. `skip` leaves it
    out, but then running on costs the policy nothing."""

    objective: Literal["policy_gradient", "dpo"] = "policy_gradient"
    """`policy_gradient` takes a clipped step on every sample. `dpo` trains on the best and the worst sample
    of each group, against the first policy."""
    advantage: AdvantageName = "step"
    """How scores and verdicts become each step's advantage. `step`, `to_go`, `min` and `blend` use a PRM's
    step scores, and `last` only its last score. `outcome` is plain GRPO on the verifier's verdict, and `rft`
    trains on correct samples alone. `prime` and `prime_rloo` learn an implicit PRM during the run. Without a
    PRM, the default is `outcome`. For an agent it is `to_go`, with an `outcome_weight` of 0.5."""
    answer_advantage: AdvantageName | None = None
    """A separate advantage for the final answer, which leaves `advantage` to the reasoning. By default
    `advantage` covers both."""
    outcome_weight: float | None = Field(None, ge=0)
    """How much of the `outcome` advantage is added to `step`, `to_go`, `min` or `last`. At 0, no verdict
    reaches the policy. By default it is 0.5 for `step`, and 0 for the others or with an `answer_advantage`.
    """
    passes: int = Field(1, ge=1)
    """How many optimiser steps are taken on each batch. In fp32, only the steps after the first can be
    clipped."""
    clip_ratio: float = Field(0.2, gt=0)
    """The ratio of a token's new probability to its old one is clipped to within this much of 1, as in PPO.
    """
    kl: float = Field(0.01, ge=0)
    """The weight of the KL divergence from the first policy. Without LoRA, it costs one more copy of the
    model on each rank."""
    dpo_beta: float = Field(0.1, gt=0)
    """DPO's beta, for the objective `dpo`. It takes the place of `kl`."""
    dpo_lm_loss_weight: float = Field(0.2, ge=0)
    """For the objective `dpo`, the weight of an added language-model loss on the better sample."""
    prime: PrimeConfig = PrimeConfig()
    """The implicit PRM that the advantages `prime` and `prime_rloo` learn. It shares the policy's other
    settings, such as LoRA and the ZeRO stage."""
    recovery: RecoveryConfig = RecoveryConfig()
    """Practice at recovering from errors. A trace that is not verified right is cut at the PRM's first bad
    step and queued, and later groups go on from that prefix."""
    monitor: Annotated[MonitorConfig, MAY_CHANGE] = MonitorConfig()
    """The alarms for reward hacking."""

    label: RelabelConfig = RelabelConfig()
    """How the new policy's traces are labelled for retraining the PRM. Nothing is taken from the recipe's own
    `label` section."""
    replay_ratio: float = Field(1.0, ge=0)
    """How many earlier traces the PRM is retrained on, for each new one."""
    retrain_updates: int = Field(50, ge=0)
    """How many updates retrain the PRM at the end of each round. 0 freezes the PRM, and labels nothing. The
    PRM keeps the loss and other settings that it was trained with, except those that you give under `train`.
    """
    retrain_lr: float | None = Field(None, gt=0)
    """The learning rate for retraining the PRM. By default it is `train.lr` if you set that, and otherwise
    the rate that the PRM was trained with."""

    workers: Annotated[int | None, MAY_CHANGE] = Field(None, ge=0)
    """How many Ray actors sample. By default there is one on each spare GPU, up to the number of problems in
    a batch. With 0, the training ranks sample."""
    cluster: Annotated[Address | None, MAY_CHANGE] = None
    """The `HOST:PORT` of a running Ray cluster for the sampling workers. By default they run on a private Ray
    on this machine."""
    gpus: Annotated[GpuShare | None, MAY_CHANGE] = None
    """The GPUs for each sampling worker: 0 for a CPU, a fraction, or a whole number. By default the GPUs are
    shared out among the workers."""
    sampler_url: Annotated[Address | None, MAY_CHANGE] = None
    """The URL of a vLLM server that samples instead of workers. It needs `lora`, since each update is sent as
    an adapter. The server must hold the policy's weights, and see the output folder at the same path."""
    patience_seconds: Annotated[float, MAY_CHANGE] = Field(900, ge=0)
    """How long to wait for a scoring service that does not answer."""
    eval_every: Annotated[int | None, MAY_CHANGE] = Field(None, ge=1)
    """The updates between measurements of the policy's accuracy. By default it is measured at the end of each
    round."""
    save_minutes: Annotated[float, MAY_CHANGE] = Field(10, gt=0)
    """The minutes between saves of the state that a stopped run resumes from. The end of each round saves
    too."""
    save_every: Annotated[int | None, MAY_CHANGE] = Field(None, ge=1)
    """Also save that state after every so many updates."""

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

    def for_agents(self) -> Self:
        """Under `step`, an agent learns to put off a hard turn for an easy one, and then never to take it."""
        if "advantage" in self.model_fields_set:
            return self
        weight = ADVANTAGES["step"].outcome_weight if self.outcome_weight is None else self.outcome_weight
        return self.but(advantage="to_go", outcome_weight=weight)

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
            raise ValueError(
                "sampler_url sends LoRA adapters to a server, which samples instead of Ray workers. "
                "Set lora.rank, and leave out workers and cluster"
            )
        if self.outcome_weight is not None and all(one.outcome_weight is None for one in self.advantages):
            raise ValueError(
                f"the advantage {self.advantage} already includes the verifier's verdict. "
                "Set outcome_weight=null"
            )
        if self.gpus is not None and not self.on_ray:
            raise ValueError("gpus is the share of each Ray worker, so set workers too")
        if any(one.of_tokens for one in self.advantages) and (
            self.answer_advantage or self.objective == "dpo"
        ):
            raise ValueError(
                "PRIME rewards each token, so it cannot go with objective=dpo or an answer_advantage"
            )
        if self.answer_advantage and self.objective == "dpo":
            raise ValueError("objective=dpo compares whole traces, so it takes no answer_advantage")
        return self
