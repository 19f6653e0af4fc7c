"""Settings of labelling. Importing this needs no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prm.job import JobSettings
from prm.policies.base import AskedModel
from prm.settings import MAY_CHANGE, Address, GpuShare, Settings

Strategy = Literal["every_step", "bisect", "tree", "positions", "outcome"]


class LabelConfig(Settings):
    strategy: Strategy = "every_step"
    """How rollouts are spent. `every_step` rolls out from each step, as Math-Shepherd does. `bisect` searches
    for the first error, and gives hard labels only. `tree` also searches wrong rollouts for their errors, as
    OmegaPRM does. `positions` gives soft values at evenly spaced steps, for models that recover from errors.
    `outcome` uses no rollouts, and labels only the last step."""
    problems: int | None = Field(None, ge=1)
    """Label only this many problems, from the start of the input. By default all are labelled. A rerun into
    the same file may change it."""
    samples: int = Field(4, ge=1)
    """How many traces the policy writes for each problem."""
    rollouts: int = Field(8, ge=1)
    """The most rollouts from one step. A rollout is the policy's attempt to finish the trace from there."""
    stop_at_error: bool = True
    """With the strategy `every_step`, spend no rollouts after a trace's first wrong step."""
    doubt: float = Field(0.05, ge=0, lt=1)
    """With the strategy `bisect`, the accepted chance of blaming a sound step. A lower value takes more
    rollouts, and 0 always allows the full number of `rollouts`."""
    searches: int = Field(16, ge=1)
    """With the strategy `tree`, the most wrong rollouts of a problem that are searched for their errors."""
    positions: int = Field(8, ge=1)
    """With the strategy `positions`, how many evenly spaced steps of a trace get a value."""
    skip_unsolved: bool = False
    """Leave out each problem that none of its samples solves."""
    max_per_outcome: int | None = Field(None, ge=1)
    """Keep at most this many right samples of a problem, and this many wrong ones. By default all are kept.
    """
    on_cut_off: Annotated[Literal["skip", "raise"], MAY_CHANGE] = "skip"
    """What to do when the token limit cuts off a sample or a rollout. With `skip` it is counted: such a
    sample is not labelled, and such a rollout has failed. `raise` stops with an error at the first cut-off.
    """

    def for_implicit(self) -> Self:
        """An implicit PRM reads only outcomes, so by default no rollout is spent on it."""
        return self if "strategy" in self.model_fields_set else self.but(strategy="outcome")


class LabelRunConfig(LabelConfig):
    """Labelling into a file."""

    reviewer: AskedModel | None = None
    """A chat model that also looks for each trace's first error: a folder, a Hub name or a chat API's URL.
    Labelling keeps only the traces on which it agrees with the rollouts. By default there is no reviewer."""
    budget: Annotated[int | None, MAY_CHANGE] = Field(None, ge=1)
    """Start no more problems once this many tokens have been generated, counted over all runs into the same
    file. The command then exits 0, with `remaining_problems` in its summary. By default there is no limit."""
    workers: Annotated[int, MAY_CHANGE] = Field(0, ge=0)
    """How many Ray actors label in parallel. With 0, labelling runs in this process. An actor that dies is
    restarted, and is given its problems again up to three times."""
    cluster: Annotated[Address | None, MAY_CHANGE] = None
    """The `HOST:PORT` of a running Ray cluster to label on, by default with a worker for each GPU. Every node
    needs this package, the policy and the verifier. A model server's API key is sent to the workers. Without
    a cluster, workers run on a private Ray on this machine."""
    gpus: Annotated[GpuShare | None, MAY_CHANGE] = None
    """The GPUs for each worker: 0 for a CPU, a fraction, or a whole number. By default the GPUs are shared
    out among the workers."""
    pilot: Annotated[int, MAY_CHANGE] = Field(16, ge=2)
    """How many random problems a dry run labels, to project the tokens and hours. A pilot that is too small
    to fill the batches overstates the hours."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpus is not None and not (self.workers or self.cluster):
            raise ValueError("gpus is the share of each Ray worker, so set workers too")
        return self


class LabelSettings(JobSettings):
    label: LabelRunConfig = LabelRunConfig()
    """How steps are labelled with rollouts."""
