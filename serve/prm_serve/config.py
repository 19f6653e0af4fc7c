"""Settings of the service."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from prm.errors import InputError
from prm.policies.base import SamplingConfig
from prm.scorers.base import ScorerConfig
from prm.searching.config import MethodName, SearchConfig
from prm.searching.methods import METHODS
from prm.settings import Address, GpuShare, Settings, is_url

KeyName = Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")]


class AutoscaleConfig(Settings):
    max_replicas: int = Field(ge=1)
    target_requests: float = Field(32, gt=0, description="in flight at each replica")
    up_seconds: float = Field(30, ge=0, description="how long the load must last")
    down_seconds: float = Field(600, ge=0)


class AppConfig(ScorerConfig):
    """What the application needs, however it is started."""

    keys: dict[KeyName, str] = Field(
        {}, description="each user's name, and the variable that holds their key"
    )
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

    policy: Address | None = Field(None, description="for chat completions: a folder, a Hub name or a URL")
    sampling: SamplingConfig = SamplingConfig()
    search: SearchConfig = Field(SearchConfig(), description="where a request does not say")
    methods: list[MethodName] = Field(list(METHODS), description="that a request may choose")
    max_candidates: int = Field(128, ge=1, description="of a request: its `n` times its `search.n`")
    max_completion_tokens: int = Field(
        8192, ge=1, description="the most that a request's `max_tokens` may be"
    )
    max_searches: int = Field(256, ge=1, description="under way at once")

    @property
    def has_local_policy(self) -> bool:
        return bool(self.policy) and not is_url(self.policy)

    def cutting_as(self, split: str) -> SamplingConfig:
        """The policy's sampling, with steps cut as a PRM with this rule cuts them."""
        sampling = self.sampling.but(split=self.split) if self.split else self.sampling
        return sampling.cutting_as(split, otherwise="auto")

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
        if reserved := self.keys.keys() & {"default", "admin"}:
            raise ValueError(f"the name {reserved.pop()} is for the key in a variable of its own")
        return self

    def require_usual_search(self) -> None:
        """A request that says nothing of the search must be within the limits."""
        if self.search.method not in self.methods:
            raise InputError(f"search.method is {self.search.method}, which is not in serve.methods.")
        if self.search.n > self.max_candidates:
            raise InputError(f"search.n is over serve.max_candidates, {self.max_candidates}.")


class ServeConfig(AppConfig):
    model: Address | None = Field(None, description="the PRM, in place of --model")
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535, description="0 takes a free one")
    cluster: Address | None = Field(None, description="a running Ray to deploy on, in place of a private one")
    name: str = Field("prm", pattern=r"^[\w-]+$", description="of the application there")


class DeployConfig(AppConfig):
    """The `args` of a `serve deploy` file."""

    model: str
