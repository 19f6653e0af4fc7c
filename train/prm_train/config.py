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
    warmup: float = Field(0.05, ge=0, le=1, description="share of the updates")
    schedule: Literal["constant", "cosine", "linear"] = "cosine"
    weight_decay: float = Field(0.0, ge=0)
    clip_norm: float = Field(1.0, ge=0, description="0 does not clip")
    micro_batch_tokens: Annotated[int, MAY_CHANGE] = Field(
        4096, ge=1, description="bounds memory; changes only the rounding"
    )
    gradient_checkpointing: Annotated[bool | Literal["auto"], MAY_CHANGE] = Field(
        "auto", description="by default, once a micro-batch would take half of the free memory"
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="bf16 or fp32, as suits the device and the model"
    )
    zero: Literal[0, 1, 2, 3] = 0
    offload: Literal["none", "optimizer", "all"] = Field("none", description="what moves to the CPU's memory")
    deepspeed: Annotated[str | None, ByContent(file_digest)] = Field(
        None, description="a DeepSpeed JSON file"
    )
    lora: LoraConfig | None = None
    nproc: Annotated[int, MAY_CHANGE] = Field(1, ge=1)
    gpu_gib: Annotated[float | None, MAY_CHANGE] = Field(
        None, gt=0, description="for a dry run: plan for GPUs with this memory, and not for this machine"
    )


class FitConfig(EngineConfig):
    """Training on a fixed data set."""

    batch_size: int = Field(32, ge=1, description="the most traces in one update, over all ranks")
    batch_tokens: int | None = Field(None, ge=1, description="the most tokens in one update")
    # Training ends at whichever limit comes first; with neither, after one epoch.
    epochs: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)
    save_minutes: Annotated[float, MAY_CHANGE] = Field(
        10, gt=0, description="between the states that a run can resume from"
    )
    save_every: Annotated[int | None, MAY_CHANGE] = Field(
        None, ge=1, description="and also every so many updates"
    )

    @property
    def most_traces(self) -> int | None:
        """A limit on tokens lifts the default limit on traces."""
        return None if self.batch_tokens and "batch_size" not in self.model_fields_set else self.batch_size


class ClassWeights(Settings):
    right: float = Field(1.0, gt=0)
    wrong: float = Field(1.0, gt=0)


class TrainConfig(FitConfig, ImportConfig):
    model: Annotated[Address | None, ByContent(model_identity)] = Field(
        None, description="what to start from; in `prm run`, by default the policy"
    )
    reference: Annotated[Address | None, ByContent(model_identity)] = Field(
        None, min_length=1, description="the model that EurusPRM is compared with"
    )
    head: HeadConfig | None = Field(None, description="by default the checkpoint's own, or else linear")
    head_only: bool = False
    precision: Precision = Field("auto", description="int8 is for a probe")  # type: ignore[assignment]
    budget: int | None = Field(None, ge=1, description="tokens that a probe reads, shared among the files")
    states: Annotated[str | None, MAY_CHANGE] = Field(
        None, description="a folder that keeps what a probe has read, for other trainings"
    )
    exclude: Annotated[str | None, ByContent(_problems_identity)] = Field(
        None, description="a file whose problems are not trained on, such as a test set"
    )
    loss: Loss = "hard"
    class_weights: ClassWeights | Literal["balanced"] = ClassWeights()
    after_error: bool = Field(False, description="after a trace's first error, use its own labels")
    lm_loss_weight: float = Field(1.0, ge=0, description="of the likelihood head, on correct traces")
    beta: float | None = Field(None, gt=0, description="of an implicit PRM; by default by the traces' length")
    max_tokens: int | None = Field(None, ge=2, description="of a trace; at most the model's context")
    max_truncated: Annotated[float, MAY_CHANGE] = Field(
        0.05, ge=0, le=1, description="share of the labels that may be cut off"
    )
    validation: float = Field(0.1, ge=0, lt=1, description="share of the problems")
    max_validation: int = Field(2000, ge=1, description="traces; the rest of that share is trained on")
    eval_every: int | None = Field(None, ge=1, description="by default a tenth of the run, and 50 at least")
    keep: Literal["best_loss", "best_f1", "last"] = "best_loss"
    carry_to: Annotated[str | None, ByContent(_data_identity)] = Field(
        None, description="a file of right solutions, in the style to be scored"
    )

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
            raise ValueError("head_only trains no adapter: set lora=null")
        if self.loss in ("pairwise", "dpo") and self.class_weights != ClassWeights():
            raise ValueError("a pair holds one of each class, so class_weights do not apply")
        return self


class WarmStartConfig(FitConfig):
    target_accuracy: float | None = Field(None, gt=0, le=1, description="stop once samples are this good")
    eval_every: int = Field(25, ge=1)
    greedy: bool = Field(False, description="Measure `target_accuracy` with greedy decoding, not with samples.")
    answer_weight: float = Field(1.0, gt=0, description="of the tokens that follow a trace's reasoning")


class DPOConfig(FitConfig):
    lr: float = Field(1e-6, gt=0)
    beta: float = Field(0.1, gt=0)
    lm_loss_weight: float = Field(0.0, ge=0, description="weight of the chosen response's own loss")
