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
    logprob: Literal["sum", "mean", "log"] = Field("sum", description="how the likelihood head pools a step")
    layer: int | None = Field(
        None, ge=1, exclude_if=is_none, description="that a probe reads, from 1; by default training picks it"
    )
    reference: bool | None = Field(
        None, exclude_if=is_none, description="whether an implicit PRM's scores use it; by default as is best"
    )

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"kind": value} if isinstance(value, str) else value


class LoraConfig(Settings):
    rank: int = Field(16, ge=1)
    alpha: float = Field(32, gt=0)
    targets: list[str] | Literal["all-linear"] = "all-linear"
    layers: int | None = Field(None, ge=1, description="adapt only the last so many; by default all")


Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


PublicFamily = Literal["qwen", "math-shepherd", "rlhflow", "skywork", "trl", "eurus"]


class ImportConfig(Settings):
    """What the files of another project's PRM may not say."""

    family: PublicFamily | None = Field(None, description="by default told from the architecture or the name")
    separator: str | None = Field(None, min_length=1, description="TRL's step_separator; by default its own")
    reference: str | None = Field(None, min_length=1, description="the model that EurusPRM is compared with")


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
