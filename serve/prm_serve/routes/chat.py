"""OpenAI's routes: chat completions, and the list of models."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from prm_serve.chat.answering import Answer
from prm_serve.chat.errors import CHAT_ROUTE, MODELS_ROUTE, ChatError
from prm_serve.chat.request import ChatRequest

router = APIRouter()

_FAILURES: dict[int | str, dict[str, Any]] = {
    404: {"description": "The service has no policy, or not that one"},
    429: {"description": "The policy's server is over its rate limit"},
    502: {"description": "The policy's server, or a critic, has failed"},
}


@router.post(CHAT_ROUTE, responses=_FAILURES)
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    """OpenAI's chat completion, chosen by a search. Each choice also has `search`, with its scores."""
    state = request.app.state
    if not state.policy:
        raise ChatError(
            "This service only scores. Start it with --policy to chat.", 404, code="model_not_found"
        )
    return Answer(body, state.fleet, state.policy)


@router.get(MODELS_ROUTE)
async def models(request: Request) -> dict[str, Any]:
    """The policy, if there is one, and then the PRM."""
    state, own = request.app.state, {"object": "model", "created": 0, "owned_by": "stepwise-prm"}
    policies = [own | {"id": state.policy.info.name, "methods": state.config.methods}] if state.policy else []
    scorer = own | {"id": state.fleet.info.name, "max_model_len": state.fleet.info.max_tokens}
    return {"object": "list", "data": [*policies, scorer]}


@router.get(MODELS_ROUTE + "/{name:path}", responses={404: {"description": "There is no such model"}})
async def model(name: str, request: Request) -> dict[str, Any]:
    """One of those."""
    for one in (await models(request))["data"]:
        if one["id"] == name:
            return one
    raise ChatError(f"There is no such model; see {MODELS_ROUTE}.", 404, "model", "model_not_found")
