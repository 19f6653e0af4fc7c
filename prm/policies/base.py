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

    # `model` and `tokenizer` count through the policy's identity.
    model: Annotated[str | None, MAY_CHANGE] = None
    """The model's name on the server. You can also end the URL with `#NAME`. By default it is the only model
    that the server lists. A rerun must still reach the same model."""
    tokenizer: Annotated[str | None, MAY_CHANGE] = None
    """A folder or Hub name that holds the model's chat template. By default the template comes from the
    server, or from the served model's name. The word `none` sends the bare prompt and a newline. A rerun must
    still get the same template."""
    concurrency: Annotated[int, MAY_CHANGE] = Field(32, ge=1, le=1024)
    """The most requests that are sent at once, over all workers."""
    timeout_seconds: Annotated[float, MAY_CHANGE] = Field(1800, gt=0)
    """How long one request may take."""
    retries: Annotated[int, MAY_CHANGE] = Field(6, ge=0, le=100)
    """How often a request is tried again after a lost connection, a 408, 409 or 429, or a temporary 5xx such
    as 529. For the chat completions of `prm serve` it is 2, unless you set it."""
    backoff_seconds: Annotated[float, MAY_CHANGE] = Field(0.5, ge=0)
    """The wait before the first retry. Each later wait is twice as long, up to a minute, and `Retry-After` is
    honoured."""
    api_key_env: Annotated[str | None, MAY_CHANGE] = None
    """The name of the environment variable that holds this server's API key. By default `OPENAI_API_KEY` is
    sent, but only to `api.openai.com` or the server in `OPENAI_BASE_URL`."""
    skip_refused: Annotated[bool, MAY_CHANGE] = False
    """If the server refuses a prompt with a 400, 413 or 422, or with `content_filter`, count the sample as
    cut off and go on. The command still stops if every prompt is refused."""
    pause_tokens: Annotated[int, MAY_CHANGE] = Field(64, ge=1)
    """In a search by steps, how many tokens to ask for at a time from a server that cannot stop at a step's
    end. Tokens past the step are dropped, but counted."""
    allow_repeats: Annotated[bool, MAY_CHANGE] = False
    """Go on even if each of the first eight groups of samples repeats one text, which suggests that the
    server is not sampling. `transformers serve` samples only with `do_sample` in the model's generation
    config."""
    extra: dict[str, JsonValue] = {}
    """More fields for every request, such as `{top_k: 0}`. A value of `null` removes a field that we would
    send."""

    @property
    def secrets(self) -> list[JsonValue]:
        without_secrets(self.extra, (found := list[JsonValue]()).append)
        return found

    @field_serializer("extra", when_used="json")
    def _without_secrets(self, extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return without_secrets(extra)


class PlacedConfig(Settings):
    """Where a model runs, if it is sampled in this process."""

    device: Annotated[str | None, MAY_CHANGE] = None
    """The device of a local model, as torch names it. By default it is a GPU, if there is one. A policy that
    is being trained ignores it."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of a local model. On a GPU that has bf16, `auto` keeps the stored precision. On a CPU it
    chooses as `scorer.precision` does. A policy that is being trained ignores it."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables for the model's chat template, such as `{enable_thinking: false}`."""


class SamplingConfig(PlacedConfig):
    temperature: float = Field(1.0, gt=0)
    """The sampling temperature."""
    max_new_tokens: int = Field(512, ge=1)
    """The most tokens in one sample. A sample that needs more is cut off. For the chat completions of `prm
    serve` it is 2,048, unless you set it."""
    max_turns: int = Field(30, ge=1)
    """The most turns in an agent's run. A run that needs more has failed."""
    split: SplitRule = "lines"
    """How a response is cut into steps: `lines`, `paragraphs`, `numbered`, `tags`, `turns`, `auto`, or your
    own `module:function`. A limit, as in `paragraphs:16`, joins neighbours into at most that many steps.
    Safety traces use their form's rule, unless you set this. Labels and checkpoints record the rule. Search
    and self-play take the PRM's rule, and refuse another."""
    batch_size: Annotated[int | None, MAY_CHANGE] = Field(None, ge=1)
    """How many samples a local policy writes at once. By default it is 64, or up to 256 if that many samples
    of full length fit in twice `cache_mb`."""
    cache_mb: Annotated[int | None, MAY_CHANGE] = Field(None, ge=0)
    """The memory, in MiB, for the prompts and prefixes that a local policy has read. The default is the same
    as that of `scorer.cache_mb`."""
    server: ServerConfig = ServerConfig()
    """How to call the policy, if it is given as a URL."""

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

    model: Address
    """The model to ask: a folder, a Hub name, or a chat API as `URL#NAME`."""
    max_new_tokens: int = Field(2048, ge=1)
    """The most tokens in one reply."""
    batch_size: Annotated[int, MAY_CHANGE] = Field(16, ge=1)
    """How many replies a local model writes at once."""
    server: ServerConfig = ServerConfig()
    """How to call the model, if it is given as a URL."""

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
