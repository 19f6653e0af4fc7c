"""Settings of labelling. Importing this needs no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prm.job import JobSettings
from prm.policies.base import AskedModel
from prm.settings import MAY_CHANGE, Address, GpuShare, Settings

Strategy = Literal["every_step", "bisect", "tree", "positions", "outcome"]


class LabelConfig(Settings):
    strategy: Strategy = "every_step"
    problems: int | None = Field(None, ge=1, description="label only the first so many")
    samples: int = Field(4, ge=1, description="traces sampled for each problem")
    rollouts: int = Field(8, ge=1, description="continuations from a step, at most")
    stop_at_error: bool = Field(True, description="for every_step")
    doubt: float = Field(
        0.05, ge=0, lt=1, description="for bisect: the accepted chance of blaming a sound step"
    )
    searches: int = Field(16, ge=1, description="for tree: wrong rollouts searched for each problem")
    positions: int = Field(8, ge=1, description="for positions")
    skip_unsolved: bool = Field(False, description="drop problems that no sample solves")
    max_per_outcome: int | None = Field(None, ge=1, description="most right, and wrong, traces a problem")
    on_cut_off: Annotated[Literal["skip", "raise"], MAY_CHANGE] = "skip"

    def for_implicit(self) -> Self:
        """An implicit PRM reads only outcomes, so by default no rollout is spent on it."""
        return self if "strategy" in self.model_fields_set else self.but(strategy="outcome")


class LabelRunConfig(LabelConfig):
    """Labelling into a file."""

    reviewer: AskedModel | None = None
    budget: Annotated[int | None, MAY_CHANGE] = Field(
        None, ge=1, description="generated tokens, over all runs into this file"
    )
    workers: Annotated[int, MAY_CHANGE] = Field(0, ge=0, description="Ray actors; 0 labels in this process")
    cluster: Annotated[Address | None, MAY_CHANGE] = Field(None, description="the address of a running Ray")
    gpus: Annotated[GpuShare | None, MAY_CHANGE] = Field(
        None, description="for each worker; by default they are shared out"
    )
    pilot: Annotated[int, MAY_CHANGE] = Field(16, ge=2, description="problems in a dry run")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpus is not None and not (self.workers or self.cluster):
            raise ValueError("gpus is each worker's share: set workers")
        return self


class LabelSettings(JobSettings):
    label: LabelRunConfig = LabelRunConfig()
