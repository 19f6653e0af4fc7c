"""Settings of training. Importing this needs no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from prm.io.files import file_digest
from prm.io.readers import Reader
from prm.model.config import HeadConfig, ImportConfig, LoraConfig, Precision
from prm.model.folders import model_identity
from prm.records import digest
from prm.settings import MAY_CHANGE, Address, ByContent, Settings, derive_seed
from prm.text.messages import problem_key

Loss = Literal["hard", "soft", "pairwise", "outcome", "dpo"]
# What a PRM learns, and not on which machine. Settings that constrain each other go together.
_OWN_SETTINGS = [
    ("loss",), ("class_weights",), ("after_error",), ("beta",), ("lm_loss_weight",), ("head_only", "lora"),
    ("max_tokens",), ("lr",), ("warmup",), ("schedule",), ("weight_decay",), ("clip_norm",),
    ("batch_size", "batch_tokens"), ("validation",),
]  # fmt: skip
# The settings that a probe reads. The others are those of DeepSpeed's training.
OF_A_PROBE = (
    "head", "loss", "after_error", "precision", "budget", "exclude", "carry_to", "max_tokens",
    "model", "states", "max_truncated", "micro_batch_tokens",
)  # fmt: skip


def _data_identity(source: str) -> str:
    return digest(Reader(source).records())


def problem_keys(source: str) -> set[str]:
    return {problem_key(problem.prompt) for problem in Reader(source).questions()}


def _problems_identity(source: str) -> str:
    return f"{derive_seed(0, sorted(problem_keys(source))):x}"


class EngineConfig(Settings):
    lr: float = Field(1e-5, gt=0)
    """The peak learning rate of AdamW."""
    warmup: float = Field(0.05, ge=0, le=1)
    """The share of the updates over which the learning rate rises to `lr`."""
    schedule: Literal["constant", "cosine", "linear"] = "cosine"
    """How the learning rate moves after the warm-up. `cosine` ends at a tenth of `lr`, and `linear` at zero.
    """
    weight_decay: float = Field(0.0, ge=0)
    """The weight decay of AdamW."""
    clip_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this norm. 0 turns clipping off."""
    micro_batch_tokens: Annotated[int, MAY_CHANGE] = Field(4096, ge=1)
    """The most tokens in one forward pass. Gradients accumulate over the passes, so a lower value saves
    memory and changes only the rounding. A longer trace goes alone, and traces that share a long prompt may
    fill twice that prompt's length."""
    gradient_checkpointing: Annotated[bool | Literal["auto"], MAY_CHANGE] = "auto"
    """Recompute each layer in the backward pass, to save memory. `auto` does so once a micro-batch's
    activations would take half of the free memory."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision to train in; the optimiser stays in fp32. `auto` chooses as `scorer.precision` does, and
    a resumed run keeps its choice. `fp16` takes ZeRO stage 1 in place of 0."""
    zero: Literal[0, 1, 2, 3] = 0
    """DeepSpeed's ZeRO stage. Stage 1 shards the optimiser's state over the ranks, 2 also the gradients, and
    3 also the weights."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What moves to the CPU's memory. `optimizer` moves its state, and needs ZeRO stage 1 or more. `all`
    moves the weights too, and needs stage 3."""
    deepspeed: Annotated[str | None, ByContent(file_digest)] = None
    """A DeepSpeed JSON file, which is laid over the configuration that the other settings make."""
    lora: LoraConfig | None = None
    """Train a LoRA adapter instead of every weight. Giving any of its settings turns it on."""
    nproc: Annotated[int, MAY_CHANGE] = Field(1, ge=1)
    """How many training processes (ranks) to start on this machine, usually one for each GPU."""
    gpu_gib: Annotated[float | None, MAY_CHANGE] = Field(None, gt=0)
    """In a dry run, plan for GPUs with this many GiB of memory. By default the plan is for this machine."""


class FitConfig(EngineConfig):
    """Training on a fixed data set."""

    batch_size: int = Field(32, ge=1)
    """The most traces in one update, over all ranks. A problem's traces stay together if they fit."""
    batch_tokens: int | None = Field(None, ge=1)
    """The most tokens in one update, over all ranks. If you set it and not `batch_size`, only the tokens are
    limited."""
    epochs: int | None = Field(None, ge=1)
    """The most passes over the data. Training ends at `epochs` or `max_steps`, whichever comes first. With
    neither, it ends after one epoch."""
    max_steps: int | None = Field(None, ge=1)
    """The most updates to make. By default only the number of epochs limits training."""
    save_minutes: Annotated[float, MAY_CHANGE] = Field(10, gt=0)
    """The minutes between saves of the state that a stopped run resumes from."""
    save_every: Annotated[int | None, MAY_CHANGE] = Field(None, ge=1)
    """Also save that state after every so many updates."""

    @property
    def most_traces(self) -> int | None:
        """A limit on tokens lifts the default limit on traces."""
        return None if self.batch_tokens and "batch_size" not in self.model_fields_set else self.batch_size


class ClassWeights(Settings):
    right: float = Field(1.0, gt=0)
    """The weight of a right step."""
    wrong: float = Field(1.0, gt=0)
    """The weight of a wrong step."""


class TrainConfig(FitConfig, ImportConfig):
    model: Annotated[Address | None, ByContent(model_identity)] = None
    """The language model or PRM that training starts from: a folder or a Hub name. `prm run` starts from the
    policy by default."""
    reference: Annotated[Address | None, ByContent(model_identity)] = Field(None, min_length=1)
    """The reference model that EurusPRM is compared with, as a folder or a Hub name. By default it is the one
    that its authors used."""
    head: HeadConfig | None = None
    """The head that turns the model's states into step scores. By default a PRM keeps its own head, and a
    language model gets a `linear` one."""
    head_only: bool = False
    """Freeze every weight but the head's. The model still runs anew in each epoch, so a probe is quicker."""
    precision: Precision = "auto"  # type: ignore[assignment]
    """The precision to train in; the optimiser stays in fp32. `auto` chooses bf16 or fp32 to suit the device
    and the model, and a resumed run keeps its choice. `fp16` takes ZeRO stage 1 in place of 0. `int8` is only
    for a probe, and is quicker on a CPU."""
    budget: int | None = Field(None, ge=1)
    """For a probe, about how many tokens of the data to read. Whole problems are drawn, and the files share
    the budget equally. By default all the data is read."""
    states: Annotated[str | None, MAY_CHANGE] = None
    """For a probe, a folder that keeps the hidden states that were read, so that a later training reads only
    what is new. By default they are deleted when training ends."""
    exclude: Annotated[str | None, ByContent(_problems_identity)] = None
    """A file, such as a test set, whose problems are left out of the training data and of `carry_to`."""
    loss: Loss = "hard"
    """`hard` is cross-entropy against each step's label, and `soft` against its value from 0 to 1. `pairwise`
    ranks a right step above a wrong one after the same prefix. `outcome` needs only each trace's verdict, and
    is the default for an implicit PRM. `dpo` ranks a right solution above a wrong one, and is only for an
    implicit PRM."""
    class_weights: ClassWeights | Literal["balanced"] = ClassWeights()
    """How much right and wrong steps weigh in the loss. `balanced` sets the weights from the counts of the
    labels."""
    after_error: bool = False
    """Use a trace's own labels for the steps after its first error. Otherwise those steps count as wrong,
    unless the trace still ends right. Turn it on for models that recover from errors."""
    lm_loss_weight: float = Field(1.0, ge=0)
    """The weight of the language-model loss on correct traces, for a `likelihood` head or an implicit PRM.
    For an implicit PRM it is 0, unless you set it."""
    beta: float | None = Field(None, gt=0)
    """For an implicit PRM, the factor that turns a log-probability ratio into a reward. By default it is 25
    divided by a solution's mean number of tokens, and at most 1."""
    max_tokens: int | None = Field(None, ge=2)
    """The most tokens in a trace. Steps past this length are dropped and counted. The model's context is the
    default, and the upper limit."""
    max_truncated: Annotated[float, MAY_CHANGE] = Field(0.05, ge=0, le=1)
    """Training refuses to start if `max_tokens` drops more than this share of the right labels, or of the
    wrong ones."""
    validation: float = Field(0.1, ge=0, lt=1)
    """The share of the problems that is held out, to choose the best weights and to set the threshold."""
    max_validation: int = Field(2000, ge=1)
    """The most traces that are held out. The rest of the `validation` share is trained on."""
    eval_every: int | None = Field(None, ge=1)
    """The updates between evaluations. By default it is a tenth of the run, and at least 50. The last update
    is always evaluated."""
    keep: Literal["best_loss", "best_f1", "last"] = "best_loss"
    """Which weights are saved: those with the lowest validation loss, those with the best first-error F1, or
    the last."""
    carry_to: Annotated[str | None, ByContent(_data_identity)] = None
    """A file of ten or more right solutions, in the style that you will score. Training sets the threshold so
    that it passes the same share of these as of the error-free validation traces. Use it if your steps are
    longer than those of the training data."""

    @property
    def on_outcomes(self) -> bool:
        return self.loss in ("outcome", "dpo")

    def continuing(self, trained: dict[str, Any]) -> Self:
        """For more training of a PRM: the settings that it was `trained` with, unless these name others."""
        # A probe's limit on tokens only shared out its budget.
        given = self.model_fields_set | ({"max_tokens"} if "layers" in trained else set())
        wanted = [key for keys in _OWN_SETTINGS if not given & {*keys} for key in keys]
        own = type(self).model_validate({key: trained[key] for key in wanted if trained.get(key) is not None})
        return self.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.head_only and self.lora:
            raise ValueError("head_only trains only the head, so it cannot go with lora. Set lora=null")
        if self.loss in ("pairwise", "dpo") and self.class_weights != ClassWeights():
            raise ValueError("class_weights do not apply to a loss on pairs, which is balanced already")
        return self


class WarmStartConfig(FitConfig):
    target_accuracy: float | None = Field(None, gt=0, le=1)
    """Stop once this share of the policy's samples for the validation problems is right. It needs
    `problems.validation`. By default training runs to its end."""
    eval_every: int = Field(25, ge=1)
    """The updates between checks of `target_accuracy`. Checks come more often as the target nears."""
    greedy: bool = False
    """Measure `target_accuracy` with greedy decoding, and not with samples."""
    answer_weight: float = Field(1.0, gt=0)
    """The weight in the loss of the tokens that follow a trace's reasoning, which must be a think block or a
    safety analysis. Lower it to put the effort into the reasoning."""


class DPOConfig(FitConfig):
    lr: float = Field(1e-6, gt=0)
    """The peak learning rate of AdamW."""
    beta: float = Field(0.1, gt=0)
    """DPO's beta. A higher value keeps the policy closer to the model that it began as."""
    lm_loss_weight: float = Field(0.0, ge=0)
    """The weight of an added language-model loss on the chosen response."""
