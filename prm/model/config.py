"""What defines a PRM besides its weights. Importing this needs no torch."""

from typing import Literal

from pydantic import Field

from prm.data.steps import SplitRule
from prm.settings import Settings

CHECKPOINT_FORMAT_VERSION = 1


class HeadConfig(Settings):
    kind: Literal["linear", "likelihood"] = "linear"
    logprob: Literal["sum", "mean"] = Field("sum", description="how the likelihood head pools a step")


class LoraConfig(Settings):
    rank: int = Field(16, ge=1)
    alpha: float = Field(32, gt=0)
    targets: list[str] | Literal["all-linear"] = "all-linear"


class Template(Settings):
    prompt_end: str = Field("\n", min_length=1)
    step_end: str = Field("\n", min_length=1, description="a step is read at this text's last token")


class ModelSpec(Settings):
    """A checkpoint's `prm.json`."""

    format_version: int = CHECKPOINT_FORMAT_VERSION
    head: HeadConfig = HeadConfig()
    template: Template = Template()
    split: SplitRule = "lines"
    threshold: float = Field(0.5, ge=0, le=1)
    temperature: float = Field(1.0, gt=0)
    adapter: bool = False
