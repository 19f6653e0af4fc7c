"""OpenAI's routes: chat completions, and the list of models."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from prm_serve.chat.answering import Answer
from prm_serve.chat.errors import CHAT_ROUTE, MODELS_ROUTE, ChatError
from prm_serve.chat.request import ChatRequest

router = APIRouter()

_FAILURES: dict[int | str, dict[str, Any]] = {
    400: {"description": "A field is invalid, over a limit or not supported, or the messages are too long."},
    404: {"description": "The service has no policy, or `model` names another model of the policy's server."},
    429: {"description": "The policy's server is over its rate limit."},
    502: {"description": "The policy's server, or a critic, has failed."},
}


@router.post(CHAT_ROUTE, responses=_FAILURES)
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    """Answer a chat with the best reply that a search finds. The service must have been given a policy.

    The reply is OpenAI's chat completion, with any thinking apart as `reasoning_content`. Its `usage` counts
    the tokens of all candidates, and adds the PRM's as `scored_tokens`. Each choice also has `search`:

    - `steps`, `scores`, `end`, `reward` and a critic's `critique` are as in `/v1/score`.
    - `method`, `n` and `model_version` name the search that ran, and its PRM.
    - `fates` counts the samples by what became of them: `chosen`, `continued`, `dropped`, `outscored`,
      `copy`, `cut_off`, `unscored` or `failed`.
    - `candidates`, if you asked for them, has each sample's `id` and `parent`, the `text` and `scores` that
      it adds, its `reward`, whether it is `finished`, and its `fate`.
    """
    state = request.app.state
    if not state.policy:
        raise ChatError(
            "This service only scores. Start it with --policy to chat.", 404, code="model_not_found"
        )
    return Answer(body, state.fleet, state.policy)


@router.get(MODELS_ROUTE)
async def models(request: Request) -> dict[str, Any]:
    """List the models in OpenAI's form: the policy, if there is one, and then the PRM.

    Each entry of `data` has the model's name as `id`. The policy's has the search `methods` that a request
    may choose, and the PRM's has its context length as `max_model_len`.
    """
    state, own = request.app.state, {"object": "model", "created": 0, "owned_by": "stepwise-prm"}
    policies = [own | {"id": state.policy.info.name, "methods": state.config.methods}] if state.policy else []
    scorer = own | {"id": state.fleet.info.name, "max_model_len": state.fleet.info.max_tokens}
    return {"object": "list", "data": [*policies, scorer]}


@router.get(MODELS_ROUTE + "/{name:path}", responses={404: {"description": "There is no such model."}})
async def model(name: str, request: Request) -> dict[str, Any]:
    """Give the entry of `/v1/models` that has this name."""
    for one in (await models(request))["data"]:
        if one["id"] == name:
            return one
    raise ChatError(
        f"There is no such model. {MODELS_ROUTE} lists those in service.", 404, "model", "model_not_found"
    )
