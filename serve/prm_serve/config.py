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
    """The most replicas to run."""
    target_requests: float = Field(32, gt=0)
    """The number of requests in flight at each replica that scaling aims for."""
    up_seconds: float = Field(30, ge=0)
    """How long the load must stay high before replicas are added."""
    down_seconds: float = Field(600, ge=0)
    """How long the load must stay low before replicas are removed."""


class AppConfig(ScorerConfig):
    """What the application needs, however it is started."""

    keys: dict[KeyName, str] = {}
    """Each user's name, and the environment variable that holds their API key, such as `{ann: ANN_KEY}`. The
    log and the metrics count usage under each name."""
    public: bool = False
    """Allow an address other than loopback even though no API key is set."""
    replicas: int = Field(1, ge=1)
    """How many copies of the PRM serve requests. With `autoscale`, it is the fewest."""
    autoscale: AutoscaleConfig | None = None
    """Add and remove replicas as the load changes. By default their number is fixed."""
    gpus: GpuShare | None = None
    """The GPUs for each replica: 0 for a CPU, a fraction, or several for a large model. By default the GPUs
    in `CUDA_VISIBLE_DEVICES` are shared out."""
    threads: int | None = Field(None, ge=1)
    """The CPU threads of each replica. By default the cores are shared out."""
    batch_wait_ms: float = Field(2.0, ge=0)
    """How long a request waits for others to share its batch. The wait ends early once they have eight times
    `micro_batch_tokens` together."""
    models_dir: Path | None = None
    """The only folder from which a swap may load another checkpoint. Swapping is off without it, or without
    `PRM_ADMIN_KEY`."""
    max_body_mb: float = Field(256, gt=0)
    """The largest request body, in MiB. A larger one gets 413. `/v1/rank` counts its prompt once for each
    candidate."""
    max_queue: int = Field(4096, ge=1)
    """The most requests that may be waiting or being scored. Another gets 503 with `Retry-After`."""
    max_queue_mb: float = Field(1024, gt=0)
    """The most MiB that the bodies of those requests may take together. Beyond that, a request gets 503."""
    drain_seconds: float = Field(120, ge=0)
    """How long a stopping service waits for the requests in flight."""
    outage_seconds: float = Field(120, gt=0)
    """How long a request waits while no replica answers, before it gets 503."""
    stall_seconds: float = Field(300, gt=0)
    """A replica is replaced if its model finishes no layer for this long."""
    unscorable: float | None = 0.0
    """The reward that `/get_reward` gives to a response that is empty, too long or not valid text. With
    `null`, such a request gets 400."""
    step_tag: str | None = Field(None, min_length=1)
    """The text that marks the end of each step in the input of `/pooling`. By default it is `<extra_0>` or
    `ки`."""

    policy: Address | None = None
    """A language model with which the service also answers chat completions, by searching: a folder, a Hub
    name or a model server's URL. By default the service only scores."""
    sampling: SamplingConfig = SamplingConfig()
    """How the policy is sampled for chat completions. What you leave out is taken from the recipe's
    `sampling`."""
    search: SearchConfig = SearchConfig()
    """The search that a chat request gets if it does not choose. What you leave out is taken from the
    recipe's `search`."""
    methods: list[MethodName] = list(METHODS)
    """The search methods that a chat request may choose. Any other gets 400."""
    max_candidates: int = Field(128, ge=1)
    """The most candidates of one chat request, which are its `n` times its `search.n`. More get 400."""
    max_completion_tokens: int = Field(8192, ge=1)
    """The highest `max_tokens` that a chat request may ask for. A higher one gets 400."""
    max_searches: int = Field(256, ge=1)
    """The most searches under way at once. Another gets 503 with `Retry-After`."""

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
            raise ValueError(
                f"keys cannot name a user `{reserved.pop()}`. The names `default` and `admin` are reserved "
                "for PRM_API_KEY and PRM_ADMIN_KEY"
            )
        return self

    def require_usual_search(self) -> None:
        """A request that says nothing of the search must be within the limits."""
        if self.search.method not in self.methods:
            raise InputError(f"search.method is {self.search.method}, which is not in serve.methods.")
        if self.search.n > self.max_candidates:
            raise InputError(f"search.n is over serve.max_candidates, {self.max_candidates}.")


class ServeConfig(AppConfig):
    model: Address | None = None
    """The PRM to serve: a folder or a Hub name. A chat model can stand in for it, as `critic:URL#NAME` or
    `critic:FOLDER`."""
    host: str = "127.0.0.1"
    """The address to listen on. Any address but loopback needs an API key in `PRM_API_KEY`, or
    `serve.public=true`."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free port, as self-play's own service does by default."""
    cluster: Address | None = None
    """The `HOST:PORT` of a running Ray cluster to deploy on. By default the service starts a private Ray on
    this machine."""
    name: str = Field("prm", pattern=r"^[\w-]+$")
    """The application's name on a Ray cluster. Any other name than the default also becomes the prefix of its
    routes."""


class DeployConfig(AppConfig):
    """The `args` of a `serve deploy` file."""

    model: str
