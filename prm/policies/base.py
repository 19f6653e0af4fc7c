"""The policy seam."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

from pydantic import Field, JsonValue, field_serializer, model_validator

from prm.addresses import without_secrets
from prm.errors import InputError, ServiceError
from prm.settings import MAY_CHANGE, Address, Settings
from prm.text import marks
from prm.text.messages import Message, Prompt
from prm.text.steps import CUSTOM, SplitRule, split_name, step_spans

# For estimates, where no count of tokens is at hand.
CHARACTERS_A_TOKEN = 4
# A `tail` has so many tokens, each with so many alternatives. Some APIs give no more than five.
TAIL_TOKENS, ALTERNATIVES = 256, 5


class ServerConfig(Settings):
    """For a model that is given as a URL."""

    # These two count through the policy's identity.
    model: Annotated[str | None, MAY_CHANGE] = Field(
        None, description="by default the only one that the server lists"
    )
    tokenizer: Annotated[str | None, MAY_CHANGE] = Field(
        None, description="holds the chat template; by default the server's own"
    )
    concurrency: Annotated[int, MAY_CHANGE] = Field(32, ge=1, le=1024, description="requests at once")
    timeout_seconds: Annotated[float, MAY_CHANGE] = Field(1800, gt=0, description="seconds for one request")
    retries: Annotated[int, MAY_CHANGE] = Field(6, ge=0, le=100)
    backoff_seconds: Annotated[float, MAY_CHANGE] = Field(
        0.5, ge=0, description="seconds before the first retry; each next waits twice as long"
    )
    api_key_env: Annotated[str | None, MAY_CHANGE] = Field(
        None, description="the variable that holds its key"
    )
    skip_refused: Annotated[bool, MAY_CHANGE] = Field(
        False, description="count input that the server refuses as cut off"
    )
    pause_tokens: Annotated[int, MAY_CHANGE] = Field(
        64, ge=1, description="asked for at a time, where it cannot stop at a step"
    )
    allow_repeats: Annotated[bool, MAY_CHANGE] = Field(
        False, description="go on even if the server seems not to sample"
    )
    extra: dict[str, JsonValue] = Field({}, description="fields for every request; null removes one of ours")

    @property
    def secrets(self) -> list[JsonValue]:
        without_secrets(self.extra, (found := list[JsonValue]()).append)
        return found

    @field_serializer("extra", when_used="json")
    def _without_secrets(self, extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return without_secrets(extra)


class PlacedConfig(Settings):
    """Of a model that is sampled in this process. One that is in training has the training's."""

    device: Annotated[str | None, MAY_CHANGE] = Field(None, description="by default a GPU, if there is one")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="as stored, where the device has bf16; else fp32"
    )
    chat_template_kwargs: dict[str, JsonValue] = Field({}, description="such as {enable_thinking: false}")


class SamplingConfig(PlacedConfig):
    temperature: float = Field(1.0, gt=0)
    max_new_tokens: int = Field(512, ge=1)
    max_turns: int = Field(30, ge=1, description="of an agent; a run that needs more has failed")
    split: SplitRule = "lines"
    batch_size: Annotated[int | None, MAY_CHANGE] = Field(
        None, ge=1, description="samples at once; by default 64, or up to 256 where memory allows"
    )
    cache_mb: Annotated[int | None, MAY_CHANGE] = Field(
        None, ge=0, description="prefixes kept between calls; by default as much as a scorer keeps"
    )
    server: ServerConfig = ServerConfig()

    def cutting_as(self, *rules: str, otherwise: SplitRule | None = None) -> Self:
        """With steps cut as a PRM and its traces have them. `auto` suits any rule."""
        known, given = set(rules) - {"auto"}, "split" in self.model_fields_set
        if not given and CUSTOM in known:
            step_spans("", CUSTOM)  # refuses, before any work
        if not given and (len(known) == 1 or (otherwise and not known)):
            return self.but(split=known.pop() if known else otherwise)
        if (other := known - {self.split}) and split_name(self.split) != CUSTOM:
            raise InputError(
                f"sampling.split is {self.split}, but the PRM or its traces use {other.pop()}. All of them "
                "must cut steps by the same rule."
            )
        return self

    @property
    def fewest_at_once(self) -> int:
        return self.batch_size or 64

    def limit(self, request: "Request") -> int:
        return min(self.max_new_tokens, request.max_tokens or self.max_new_tokens)


class AskedModel(PlacedConfig):
    """A judge or a teacher. It only answers questions, so a chat API will do."""

    model: Address = Field(description="a folder, a Hub name, or the URL of a chat API")
    max_new_tokens: int = Field(2048, ge=1)
    batch_size: Annotated[int, MAY_CHANGE] = Field(16, ge=1)
    server: ServerConfig = ServerConfig()

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"model": value} if isinstance(value, str) else value

    @property
    def sampling(self) -> SamplingConfig:
        shared = AskedModel.model_fields.keys() & SamplingConfig.model_fields.keys()
        return SamplingConfig(**{name: getattr(self, name) for name in shared})

    def identity(self) -> str:
        from prm.policies.named import policy_identity  # which imports this module

        return policy_identity(self.model, self.sampling, chat=True)

    def fingerprint(self, *names: str) -> dict[str, Any]:
        return super().fingerprint(*names) | {"model": self.identity()}


@dataclass(frozen=True)
class Request:
    """Continue the response `prefix` to `prompt`, `n` times. The same seed gives the same samples.

    With `pause`, a sample may end early with that finish reason: once it holds this text, if the policy can.
    """

    prompt: Prompt
    prefix: str = ""
    n: int = 1
    seed: int = 0
    greedy: bool = False
    pause: str | None = None
    max_tokens: int | None = None  # in place of `max_new_tokens`, if it is fewer
    tail: bool = False  # its completions are to have one, if the policy can
    temperature: float | None = None  # in place of the policy's own
    top_p: float = 1
    stop: tuple[str, ...] = ()  # a sample may end once it holds one of these, and the caller cuts it there
    # Only for a server: further fields of the request, and whether it must go to the chat API.
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    chat: bool = False


class Token(NamedTuple):
    text: str
    alternatives: Sequence[tuple[str, float]]  # the likeliest in its place, with their log-probabilities


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: Literal["stop", "length", "pause"]
    # Where the policy can give them: what it read, and what it sampled, the end token included.
    prompt_ids: Sequence[int] | None = None
    token_ids: Sequence[int] | None = None
    logprobs: Sequence[float] | None = None
    tokens: int = 0  # generated
    thinking: bool = False  # it never closed a think block that the chat template opened
    opened: bool = True  # False if the template is known to open none
    tail: Sequence[Token] = ()  # its last tokens
    message: Message | None = None  # with tools, or with `chat`: the whole reply, with its calls
    skipped: bool = field(default=False, compare=False)  # the input did not fit, or was refused
    prompt_tokens: int = field(default=0, compare=False)  # read for it; those that a group shares count once
    failure: ServiceError | None = None  # of the server, where a caller goes on without this sample

    @property
    def judged_text(self) -> str:
        """For a safety judge, from which a stray closing tag must hide nothing."""
        if self.thinking:
            return marks.THINK_OPEN + self.text
        if self.opened or marks.opens_thinking(self.text):
            return self.text
        return marks.THINKING.sub(lambda mark: f"{mark[0][:2]} {mark[0][2:]}", self.text)

    def text_only(self) -> "Completion":
        return replace(self, prompt_ids=None, token_ids=None, logprobs=None, tail=(), message=None)


class Policy(Protocol):
    def generate(
        self, requests: Sequence[Request], done: Callable[[int], None] | None = None
    ) -> list[list[Completion]]:
        """Each request's completions, in order. `done` is told of each further count of completions."""
        ...

    def forget(self) -> None:
        """Drop whatever is kept from earlier calls."""
        ...
