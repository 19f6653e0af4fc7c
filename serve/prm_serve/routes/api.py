"""The HTTP application: the routes, behind the guard, with errors as statuses."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from fastapi.security import HTTPBearer

from prm.errors import InputError, PRMError, Unavailable, VersionGone
from prm_serve.routes import peers, scoring
from prm_serve.routes.guard import RETRY, Guard, Queue
from prm_serve.routes.keys import Keys
from prm_serve.routes.metrics import Metrics
from prm_serve.routes.request_log import RequestLog

_STATUSES = {InputError: 400, VersionGone: 409, Unavailable: 503}
_REFUSALS = {
    400: "The body cannot be read",
    401: "The key is missing or wrong",
    403: "The service is not set up to allow this",
    408: "The body stopped arriving",
    413: "The body is too large",
    503: "The queue is full, or no replica answers; see Retry-After",
}


def make_api(fleet: Any, keys: Keys, queue: Queue, metrics: Metrics, log: RequestLog) -> FastAPI:
    api = FastAPI(
        title="stepwise-prm",
        version=version("stepwise-prm"),
        docs_url=None,  # these pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the schema; the guard checks the key
        responses={status: {"description": text} for status, text in _REFUSALS.items()},
        exception_handlers={RequestValidationError: _invalid_body, PRMError: _failure},
    )
    api.state.fleet, api.state.config, api.state.queue, api.state.metrics = (
        fleet,
        queue.config,
        queue,
        metrics,
    )
    for router in (scoring.router, peers.router):
        api.include_router(router)
    api.add_middleware(Guard, keys, queue, metrics, log, {"/", *api.openapi()["paths"]})
    return api


async def _invalid_body(_: Request, error: RequestValidationError) -> Response:
    # The default reply echoes the input, which may be huge or not even encodable.
    detail = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in error.errors()[:20]]
    return Response(json.dumps({"detail": detail}), 422, media_type="application/json")


async def _failure(_: Request, error: PRMError) -> Response:
    status = _STATUSES.get(type(error), 500)
    return Response(
        json.dumps({"detail": str(error)}), status, RETRY if status == 503 else None, "application/json"
    )
