"""A chat request: the fields that we honour, that go on to the policy's server, and that are refused."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictInt, field_validator

from prm.policies.base import Request, SamplingConfig
from prm.records import Problem
from prm.scoring import MAX_STEPS, Aggregate, ModelInfo
from prm.searching.config import MethodName, SearchConfig
from prm.searching.methods import METHODS
from prm.text.messages import Message, as_messages, uses_tools, with_tools
from prm_serve.chat.errors import TOO_LONG, ChatError, refusal
from prm_serve.config import AppConfig

# These limit what goes to the policy with every sample.
MAX_PASSED_ON_BYTES, MAX_BYTES_A_TOKEN = 2**20, 32
# An application that names no limit expects a whole reply, and a recipe's default would cut many short.
USUAL_TOKENS = 2048
# Below it, logits could overflow, and that would fail the whole batch.
LOWEST_TEMPERATURE = 1e-5

_Count = Annotated[StrictInt, Field(ge=1)]
_Stop = Annotated[str, Field(max_length=256)]

# With one of these values a field asks for nothing, as many clients send it by default.
_NEUTRAL: dict[str, list[JsonValue]] = {
    **{name: [False] for name in ("logprobs", "store", "echo")},
    **{name: [0] for name in ("top_logprobs", "frequency_penalty", "presence_penalty")},
    "best_of": [1],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}
# No search can honour these: they ask for what a reply does not hold, or would get round the limits.
_NEVER = {
    *("logprobs", "top_logprobs", "prompt_logprobs", "audio", "modalities", "store", "web_search_options"),
    *(
        "functions",
        "function_call",
        "prompt",
        "prompt_embeds",
        "suffix",
        "echo",
        "best_of",
        "use_beam_search",
    ),
    *("n_predict", "n_cmpl", "max_new_tokens", "continue_final_message", "add_generation_prompt"),
}
# These say who is asking, and change no sample.
_NOTES = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
# These shape a whole message, so only a server's chat API can apply them.
_OF_A_MESSAGE = re.compile(
    r"response_format|chat_template.*|reasoning.*|.*thinking.*|verbosity|prediction|documents"
    r"|guided_.*|structur.*|grammar.*|json_schema|regex|ebnf|min_tokens"
)


class SearchRequest(BaseModel, use_attribute_docstrings=True):
    """How to search for the reply. What is left out is taken from the service's `search` settings."""

    model_config = ConfigDict(extra="forbid")

    method: MethodName | None = None
    """The search method. It must be among the service's `serve.methods`."""
    n: _Count | None = None
    """The size of the search: how many whole replies it samples, or how many next steps in each round."""
    aggregate: Aggregate | None = None
    """How a candidate's step scores become its reward."""
    candidates: bool = False
    """Also return every candidate, with its scores and what became of it."""


class StreamOptions(BaseModel, use_attribute_docstrings=True):
    include_usage: bool | None = None
    """End the stream with a chunk that holds `usage`."""


class ChatRequest(BaseModel, use_attribute_docstrings=True):
    """OpenAI's request. A field that is not listed, such as `top_k`, is passed on to the policy's server, and
    a local policy refuses it. Fields that no search can honour, such as `logprobs`, get 400."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    """Any name is taken, and the reply names the policy. Only another model of the policy's server gets 404.
    """
    messages: list[Message] = Field(min_length=1, max_length=MAX_STEPS - 1, fail_fast=True)
    """The conversation so far, in text only. The policy and the PRM read all of it."""
    max_tokens: _Count | None = None
    """The most tokens in each candidate. By default it is 2,048, or the service's `sampling.max_new_tokens`
    if that is set."""
    max_completion_tokens: _Count | None = None
    """The same as `max_tokens`. If both are given, this one counts."""
    temperature: float | None = Field(None, ge=0, le=100)
    """The sampling temperature. At 0 there is only one candidate, which is scored, but nothing is searched.
    """
    top_p: float | None = Field(None, ge=0, le=1)
    """Sample only from the likeliest tokens that together have this probability."""
    stop: list[_Stop] | None = Field(None, max_length=16)
    """A text, or a list of texts, at which the reply ends. The PRM judges such a reply as if it were whole.
    """
    seed: StrictInt | None = None
    """The seed of the samples."""
    n: _Count | None = None
    """How many choices to return, each from a search of its own. By default there is one."""
    stream: bool | None = None
    """Send the reply as server-sent events. A step is sent once no other candidate can replace it."""
    stream_options: StreamOptions | None = None
    """Options for a stream."""
    tools: list[dict[str, JsonValue]] | None = None
    """The tools that the policy may call. With tools, a whole message is one step."""
    tool_choice: Literal["none", "auto", "required"] | dict[str, JsonValue] | None = None
    """Whether the policy may or must call a tool. A local policy takes only `auto` and `none`."""
    parallel_tool_calls: bool | None = None
    """If false, only a message's first tool call is kept and scored."""
    search: SearchRequest | None = None
    """How to search for the reply. This field is not in OpenAI's API."""

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("messages")
    @classmethod
    def _known_roles(cls, messages: list[Message]) -> list[Message]:
        for message in messages:
            message.role = "system" if message.role == "developer" else message.role  # as templates call it
            if message.role not in ("system", "user", "assistant", "tool"):
                raise ValueError("a role must be system, developer, user, assistant or tool")
        if not any(message.text.strip() for message in messages):
            raise ValueError("the messages are all blank")
        return messages


@dataclass(frozen=True)
class PolicyInfo:
    name: str
    is_server: bool
    continues: bool  # from a prefix, so that it can be searched step by step
    others: list[str]  # the other models of its server


@dataclass(frozen=True)
class Order:
    """A request that has passed every check, in the terms of a search."""

    problem: Problem
    asked: Request  # what every call to the policy shares
    search: SearchConfig
    sampling: SamplingConfig
    one_call: bool = False  # a message may make no more


def order_of(body: ChatRequest, config: AppConfig, policy: PolicyInfo, prm: ModelInfo) -> Order:
    sizes = _sizes(body)
    if sizes["messages"] + sizes["tools"] > MAX_BYTES_A_TOKEN * prm.max_tokens:
        name = max("messages", "tools", key=sizes.__getitem__)
        message = f"The {name} are far longer than the PRM's context of {prm.max_tokens} tokens."
        raise ChatError(message, 400, name, TOO_LONG)
    if body.model in policy.others:
        message = f"This service searches with {policy.name}, and not with the other models of its server."
        raise ChatError(message, 404, "model", "model_not_found")
    extra = _passed_on(body, config, policy)
    if sum(sizes[name] for name in extra) > MAX_PASSED_ON_BYTES:
        reason = f"is too long. The fields that are passed on may have {MAX_PASSED_ON_BYTES} bytes in all."
        raise refusal(max(extra, key=sizes.__getitem__), reason)
    greedy = body.top_p == 0 or (body.temperature is not None and body.temperature < LOWEST_TEMPERATURE)
    whole = [name for name in extra if _OF_A_MESSAGE.fullmatch(name)]
    offered = body.tools if policy.is_server or body.tool_choice != "none" else None
    problem = Problem(prompt=with_tools(body.messages, offered))
    is_turn = uses_tools(as_messages(problem.prompt))
    asked = Request(
        problem.prompt,
        greedy=greedy,
        temperature=None if greedy else body.temperature,
        top_p=body.top_p or 1,
        stop=tuple(filter(None, body.stop or ())),
        extra=extra,
        chat=policy.is_server and bool(whole or is_turn or not policy.continues),
    )
    search = _search(body, config, greedy)
    if METHODS[search.method].needs_steps and (is_turn or asked.chat):
        # A turn is one step, so there these methods all come to the same.
        if body.search and body.search.method and not is_turn:
            cause = f"a request with `{whole[0][:100]}`" if whole else "a server that has only a chat API"
            raise refusal(
                "search.method", f"{search.method} goes step by step, which {cause} does not allow."
            )
        search = search.but(method="best_of_n")
    sampling = config.cutting_as(prm.split).but(max_new_tokens=_most_tokens(body, config))
    return Order(problem, asked, search, sampling, one_call=body.parallel_tool_calls is False)


def _sizes(body: ChatRequest) -> dict[str, int]:
    """Each field's bytes as JSON."""
    sizes = {}
    for name, value in body.model_dump().items():
        try:
            sizes[name] = len(json.dumps({name: value}, ensure_ascii=False, allow_nan=False).encode())
        except ValueError:
            raise refusal(
                ascii(name)[1:-1], "holds half a character, or a number that is not finite."
            ) from None
    return sizes


def _most_tokens(body: ChatRequest, config: AppConfig) -> int:
    for name in ("max_completion_tokens", "max_tokens"):
        if (tokens := getattr(body, name)) and tokens > config.max_completion_tokens:
            raise refusal(name, f"is over serve.max_completion_tokens, {config.max_completion_tokens}.")
    usual = min(config.sampling.given().get("max_new_tokens", USUAL_TOKENS), config.max_completion_tokens)
    return body.max_completion_tokens or body.max_tokens or usual


def _passed_on(body: ChatRequest, config: AppConfig, policy: PolicyInfo) -> dict[str, Any]:
    given = (body.model_extra or {}).items()
    extra = {k: v for k, v in given if v is not None and v not in _NEUTRAL.get(k, []) and k not in _NOTES}
    for name in extra:
        if name in _NEVER:
            raise refusal(name, "cannot be honoured in a search. Leave it out.")
        if not policy.is_server:
            raise refusal(
                name,
                "cannot be honoured by a local policy. Leave it out, or start the service with a model "
                "server as its policy.",
            )
    if body.tool_choice not in (None, "none", "auto") and not (body.tools and policy.is_server):
        raise refusal("tool_choice", "can force a call only with `tools`, and with a server as the policy.")
    if body.tools and policy.is_server:
        extra |= body.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True)
    sent = extra | body.model_dump(include={"temperature", "top_p", "stop", "seed"}, exclude_none=True)
    for name, fixed in config.sampling.server.extra.items():
        if sent.get(name, fixed) != fixed:
            raise refusal(name, "is fixed by this service, in sampling.server.extra. Leave it out.")
    return extra


def _search(body: ChatRequest, config: AppConfig, greedy: bool) -> SearchConfig:
    given = body.search.model_dump(exclude={"candidates"}, exclude_none=True) if body.search else {}
    search = config.search.but(**given | ({"n": 1} if greedy else {}))  # its samples would all be the same
    if search.method not in config.methods:
        raise refusal("search.method", f"must be one of {', '.join(config.methods)}, as serve.methods says.")
    if (total := search.n * (body.n or 1)) > config.max_candidates:
        reason = f"asks for {total} candidates in all, and serve.max_candidates is {config.max_candidates}."
        raise refusal("search.n" if search.n > config.max_candidates else "n", reason)
    return search
