"""The HTTP application: the routes, behind the guard, with errors as statuses."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from prm.errors import PRMError
from prm_serve.chat.errors import CHAT_ROUTE, ChatError, error_body, status_of
from prm_serve.routes import chat, peers, scoring
from prm_serve.routes.guard import RETRY, Guard, Queue, route_of
from prm_serve.routes.keys import Keys
from prm_serve.routes.metrics import Metrics
from prm_serve.routes.request_log import RequestLog

_REFUSALS = {
    400: "The body cannot be read, or is nested too deeply.",
    401: "The key is missing or wrong.",
    403: "The service has no API key and is not `serve.public`, and it was called beyond loopback.",
    408: "The body stopped arriving, or arrives too slowly.",
    413: "The body is over `serve.max_body_mb`, or has too many values or keys.",
    503: "The queue is full, the service is stopping, or no replica answers. See `Retry-After`.",
}


def make_api(
    fleet: Any, keys: Keys, queue: Queue, metrics: Metrics, log: RequestLog, policy: Any = None
) -> FastAPI:
    api = FastAPI(
        title="stepwise-prm",
        version=version("stepwise-prm"),
        docs_url=None,  # these pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the schema; the guard checks the key
        responses={status: {"description": text} for status, text in _REFUSALS.items()},
        exception_handlers={
            RequestValidationError: _invalid_body,
            PRMError: _failure,
            HTTPException: _refused,
        },
    )
    api.state.fleet, api.state.policy = fleet, policy
    api.state.config, api.state.queue, api.state.metrics = queue.config, queue, metrics
    for router in (scoring.router, peers.router, chat.router):
        api.include_router(router)
    api.add_middleware(Guard, keys, queue, metrics, log, {"/", *api.openapi()["paths"]})
    return api


async def _invalid_body(request: Request, error: RequestValidationError) -> Response:
    # The default reply echoes the input, which may be huge or not even encodable.
    detail = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in error.errors()[:20]]
    if isinstance(error.body, bytes):  # FastAPI has not read it as JSON
        detail[0]["msg"] = "Send the body as JSON, with the header `Content-Type: application/json`"
    if route_of(request.scope) != CHAT_ROUTE:
        return Response(json.dumps({"detail": detail}), 422, media_type="application/json")
    first = detail[0]
    field = "" if first["type"] == "json_invalid" else ".".join(map(str, first["loc"][1:]))[:100]
    message = f"{f'`{field}`' if field else 'The body'}: {first['msg'].removeprefix('Value error, ')[:500]}"
    return await _failure(request, ChatError(message, param=field or None))


async def _failure(request: Request, error: PRMError) -> Response:
    body = error_body(route_of(request.scope), status := status_of(error), str(error), error)
    return Response(json.dumps(body), status, RETRY if status == 503 else None, "application/json")


async def _refused(request: Request, error: HTTPException) -> Response:
    body = error_body(route_of(request.scope), error.status_code, error.detail)
    return Response(json.dumps(body), error.status_code, error.headers, "application/json")
