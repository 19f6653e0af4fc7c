"""What defines a PRM besides its weights. Importing this needs no torch."""

from typing import Literal

from pydantic import Field

from prm.data.steps import SplitRule
from prm.settings import Settings

CHECKPOINT_FORMAT_VERSION = 1


class HeadConfig(Settings):
    kind: Literal["linear", "likelihood"] = "linear"
    logprob: Literal["sum", "mean", "log"] = Field("sum", description="how the likelihood head pools a step")


class LoraConfig(Settings):
    rank: int = Field(16, ge=1)
    alpha: float = Field(32, gt=0)
    targets: list[str] | Literal["all-linear"] = "all-linear"


Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


class ScorerConfig(Settings):
    precision: Precision = Field("auto", description="auto is bf16 on a GPU that has it, and else fp32")
    batch_tokens: int = Field(4096, ge=1, description="new tokens in one forward pass")
    cache_mb: int = Field(1024, ge=0, description="segments kept between calls; 0 keeps none")


class Template(Settings):
    prompt_end: str = Field("\n", min_length=1)
    step_end: str = Field("\n", min_length=1, description="a step is read at this text's last token")


class ModelSpec(Settings):
    """A checkpoint's `prm.json`."""

    format_version: int = CHECKPOINT_FORMAT_VERSION
    head: HeadConfig = HeadConfig()
    template: Template = Template()
    split: SplitRule = "auto"
    threshold: float = Field(0.5, ge=0, le=1)
    temperature: float = Field(1.0, gt=0)
    adapter: bool = False
