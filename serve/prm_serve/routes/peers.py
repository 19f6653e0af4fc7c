"""The routes of OpenRLHF's reward server and of vLLM, so that their clients change only a URL."""

import asyncio
import time
import uuid
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StrictInt, model_validator

from prm.errors import PRMError
from prm.rl.rewards import UNSCORABLE, reward_of
from prm.scorers.tagged import Tagged
from prm.scoring import MAX_ITEMS, Aggregate, Failed, Item, Scored
from prm.text.messages import Message
from prm.text.transcripts import split_query

router = APIRouter()

_Texts = Annotated[list[str], Field(max_length=MAX_ITEMS, fail_fast=True)]
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_InQuery = Annotated[Aggregate, Query(description="How a response's step scores become its reward.")]


class RewardRequest(BaseModel, use_attribute_docstrings=True):
    """OpenRLHF's request. Its `labels` field is accepted, and not used."""

    query: _Texts
    """Each prompt and its response as one text."""
    prompts: _Texts | None = None
    """The prompt of each query, which tells where its response begins."""

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if self.prompts and len(self.prompts) != len(self.query):
            raise ValueError(f"{len(self.query)} queries but {len(self.prompts)} prompts")
        return self

    def items(self) -> list[Item]:
        items = []
        for number, query in enumerate(self.query):
            try:
                prompt, response = split_query(query, self.prompts[number] if self.prompts else None)
            except ValueError as error:
                raise HTTPException(400, f"Query {number}: {error}.") from None
            items.append(Item(prompt=prompt, response=response, finished=True))
        return items


class Rewards(BaseModel, use_attribute_docstrings=True):
    rewards: list[float]
    """The reward of each query."""
    scores: list[float]
    """The same rewards, clipped to the range from 0 to 1."""
    extra_logs: dict[str, list[float]]
    """For each reason that a response may be unscorable, a list with 1 for each such query and 0 for the
    rest."""


@router.post(
    "/get_reward",
    responses={400: {"description": "A query cannot be divided into its prompt and its response."}},
)
async def get_reward(body: RewardRequest, request: Request, aggregate: _InQuery = "min") -> Rewards:
    """Give rewards as OpenRLHF's reward server does. An empty or over-long response gets a fixed reward."""
    state, rewards = request.app.state, []
    logs: dict[str, list[float]] = {name: [] for name in UNSCORABLE.values()}
    for result in await state.fleet.score(await asyncio.to_thread(body.items), aggregate):
        try:
            reward, counts = reward_of(result, state.config.unscorable)
        except PRMError as error:
            raise HTTPException(400 if result.error.code in UNSCORABLE else 500, str(error)) from None
        if isinstance(result, Failed):
            state.metrics.unscorable.labels(result.error.code).inc()
        rewards.append(reward)
        for name, count in counts.items():
            logs[name].append(count)
    return Rewards(rewards=rewards, scores=[min(max(reward, 0), 1) for reward in rewards], extra_logs=logs)


class PoolingRequest(BaseModel, use_attribute_docstrings=True):
    """vLLM's request. Its other fields are accepted, and not used."""

    input: str | _Texts | _Ids | Annotated[list[_Ids], Field(max_length=MAX_ITEMS, fail_fast=True)] | None = (
        None
    )
    """One input or a list of them, as text or as the served model's token ids, with a step tag after each
    step. Give either `input` or `messages`."""
    model: str | None = None
    """If given, it must name the model in service. Leave it out to follow swaps."""
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)] | None = None
    """A conversation, with a step tag after each step."""
    # Any other value would ask for other numbers than we give.
    encoding_format: Literal["float"] = "float"
    """Only `float` is supported."""
    use_activation: Literal[True] | None = None
    """Only true is supported, since the service gives no raw logits."""
    truncate_prompt_tokens: Literal[-1] | None = None
    """Only -1 is accepted. No input is ever truncated."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("give either `input` or `messages`")
        return self

    def contents(self) -> list[Any]:
        if self.input is None:
            return [self.messages]
        single = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        return [self.input] if single else list(self.input)


class Pooled(BaseModel, use_attribute_docstrings=True):
    index: int
    """The input's place in the request, from 0."""
    object: str = "pooling"
    """Always `pooling`."""
    data: list[tuple[float, float]]
    """For each step, the chance that it is wrong and the chance that it is right."""


class Pooling(BaseModel, use_attribute_docstrings=True):
    id: str
    """A random id for this reply."""
    object: str = "list"
    """Always `list`."""
    created: int
    """The time of the reply, in seconds since 1970."""
    model: str
    """The name of the model in service."""
    data: list[Pooled]
    """A result for each input."""
    usage: dict[str, int]
    """`prompt_tokens` and `total_tokens` count the scored tokens, and `completion_tokens` is 0."""


@router.post(
    "/pooling",
    response_model=Pooling,
    responses={
        400: {"description": "An input cannot be scored, which fails the whole request."},
        404: {"description": "`model` names another model than the one in service."},
    },
)
async def pooling(body: PoolingRequest, request: Request) -> Pooling | JSONResponse:
    """Score steps as vLLM's pooling route does for a PRM, with a row for each step tag in the input."""
    state, data = request.app.state, []
    if body.model and not state.fleet.serves(body.model):
        return _vllm_error(404, f"That model is not served here; {state.fleet.info.name} is.")
    scores = await state.fleet.score([Tagged(content, state.config.step_tag) for content in body.contents()])
    for index, result in enumerate(scores):
        if isinstance(result, Failed) and result.error.code != "no_steps":
            status = 400 if result.error.code in UNSCORABLE else 500
            return _vllm_error(status, f"Input {index}: {result.error.message}")
        steps = result.scores if isinstance(result, Scored) else []
        data.append(Pooled(index=index, data=[(1 - score, score) for score in steps]))
    usage = {
        "prompt_tokens": scores.usage.tokens,
        "total_tokens": scores.usage.tokens,
        "completion_tokens": 0,
    }
    name = state.fleet.info.name
    return Pooling(
        id=f"pooling-{uuid.uuid4().hex}", created=int(time.time()), model=name, data=data, usage=usage
    )


def _vllm_error(status: int, message: str) -> JSONResponse:
    kind = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}[status]
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)
