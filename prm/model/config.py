"""What defines a PRM besides its weights. Importing this needs no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prm.model.heads import HEADS
from prm.settings import Settings, one_of
from prm.text.messages import is_none
from prm.text.steps import SplitName

CHECKPOINT_FORMAT_VERSION = 2


class HeadConfig(Settings):
    kind: Annotated[str, one_of(HEADS)] = "linear"
    """How a step's score is computed. `linear` reads the last hidden state at the end of the step, and is the
    only head that can be exported. `mlp` puts a linear layer and a ReLU before that. `likelihood` adds the
    step's log-probability to `linear`. `probe` fits a logistic regression on a middle layer of a frozen
    model. `implicit` uses the model's own log-probabilities, and learns from outcomes alone."""
    logprob: Literal["sum", "mean", "log"] = "sum"
    """How the `likelihood` head pools the log-probabilities of a step's tokens. `sum` also measures length,
    so in RL it favours short steps, and `mean` does not. `log` ranks as `sum` does, but keeps one long step
    from outweighing the hidden state."""
    layer: int | None = Field(None, ge=1, exclude_if=is_none)
    """The layer that a probe reads, counted from 1. By default cross-validation picks it."""
    reference: bool | None = Field(None, exclude_if=is_none)
    """Whether an implicit PRM's scores compare it with the model that it began as. That takes a second
    forward pass. By default training keeps whichever way has the lower validation loss."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"kind": value} if isinstance(value, str) else value


class LoraConfig(Settings):
    rank: int = Field(16, ge=1)
    """The rank of the adapter's matrices."""
    alpha: float = Field(32, gt=0)
    """The adapter's output is scaled by `alpha / rank`."""
    targets: list[str] | Literal["all-linear"] = "all-linear"
    """The names of the modules that get an adapter. In a mixture of experts, `all-linear` means the attention
    layers. To train the experts too, list `gate_proj`, `up_proj` and `down_proj`."""
    layers: int | None = Field(None, ge=1)
    """Adapt only this many layers, counted from the last. By default all are adapted."""


Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


PublicFamily = Literal["qwen", "math-shepherd", "rlhflow", "skywork", "trl", "eurus"]


class ImportConfig(Settings):
    """What the files of another project's PRM may not say."""

    family: PublicFamily | None = None
    """Which project's input format a public PRM uses. By default the model's architecture or name tells, so
    set it for a renamed folder."""
    separator: str | None = Field(None, min_length=1)
    """The text after each step, for a PRM that TRL trained. By default it is read from the checkpoint's
    `training_args.bin`, or else it is a newline."""
    reference: str | None = Field(None, min_length=1)
    """The reference model that EurusPRM is compared with, as a folder or a Hub name. By default it is the one
    that its authors used."""


class Template(Settings):
    """The text around the prompt and the steps. Here, unlike in users' text, special tokens count."""

    leading: bool = Field(True, description="begin with the start token, if the tokeniser adds one")
    prompt_start: str = ""
    prompt_end: str = "\n"
    first_step_start: str = ""
    later_step_start: str = ""
    step_end: str = Field("\n", description="a step is read at this text's last token")
    end: str = Field("", description="follows a finished response, and is read like a step; or nothing")
    # apart: users' text and the template's are tokenised separately. joined: as running text.
    # lines: the prompt as running text, and each line of a step apart, with `step_end` after it.
    # sampled: as running text, in the very tokens that a policy would write. It has no `step_end`.
    tokenise: Literal["apart", "joined", "lines", "sampled"] = "apart"
    numbered: bool = Field(False, description="put `Step k: ` before a step that lacks it")
    trimmed: bool = Field(False, description="as a chat template that trims its messages")
    system: bool = Field(True, description="keep a prompt's system messages")

    @model_validator(mode="after")
    def _marks_its_steps(self) -> Self:
        if bool(self.step_end) == (self.tokenise == "sampled"):
            raise ValueError("step_end must be empty if tokenise is `sampled`, and only then")
        return self


class ModelSpec(Settings):
    """A checkpoint's `prm.json`."""

    format_version: int = CHECKPOINT_FORMAT_VERSION
    head: HeadConfig = HeadConfig()
    template: Template = Template()
    split: SplitName = "auto"
    threshold: float = Field(0.5, ge=0, le=1)
    temperature: float = Field(1.0, gt=0)
    adapter: bool = False
    stores_reference: bool = Field(False, exclude_if=lambda stores: not stores)
