"""Settings of the service."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from prm.scorers.base import ScorerConfig
from prm.settings import Address, GpuShare, Settings


class AutoscaleConfig(Settings):
    max_replicas: int = Field(ge=1)
    target_requests: float = Field(32, gt=0, description="in flight at each replica")
    up_seconds: float = Field(30, ge=0, description="how long the load must last")
    down_seconds: float = Field(600, ge=0)


class AppConfig(ScorerConfig):
    """What the application needs, however it is started."""

    public: bool = Field(False, description="without an API key, serve addresses other than loopback")
    replicas: int = Field(1, ge=1, description="with `autoscale`, the fewest")
    autoscale: AutoscaleConfig | None = None
    gpus: GpuShare | None = Field(None, description="for each replica; by default they are shared out")
    threads: int | None = Field(
        None, ge=1, description="for each replica; by default the cores are shared out"
    )
    batch_wait_ms: float = Field(2.0, ge=0, description="how long a request waits for company")
    models_dir: Path | None = Field(None, description="the only folder that swaps load from")
    max_body_mb: float = Field(256, gt=0)
    max_queue: int = Field(4096, ge=1, description="requests that wait or are being scored")
    max_queue_mb: float = Field(1024, gt=0, description="of their bodies together")
    drain_seconds: float = Field(120, ge=0, description="how long a stop waits for requests in flight")
    outage_seconds: float = Field(120, gt=0, description="how long a request waits if no replica answers")
    stall_seconds: float = Field(300, gt=0, description="in one layer, before the replica is replaced")
    unscorable: float | None = Field(0.0, description="/get_reward's, for an empty or over-long response")
    step_tag: str | None = Field(None, min_length=1, description="/pooling's; by default <extra_0> or ки")

    @property
    def max_replicas(self) -> int:
        return self.autoscale.max_replicas if self.autoscale else self.replicas

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_replicas < self.replicas:
            raise ValueError("autoscale.max_replicas is less than replicas")
        if self.gpus == 0 and (self.device or "").startswith("cuda"):
            raise ValueError(f"gpus=0 means CPUs, but the device is {self.device}")
        if self.max_queue_mb < self.max_body_mb:
            raise ValueError("max_queue_mb is less than max_body_mb")
        return self


class ServeConfig(AppConfig):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535, description="0 takes a free one")
    cluster: Address | None = Field(None, description="a running Ray to deploy on, in place of a private one")
    name: str = Field("prm", pattern=r"^[\w-]+$", description="of the application there")


class DeployConfig(AppConfig):
    """The `args` of a `serve deploy` file."""

    model: str
