"""Our own routes."""

import asyncio
import json
import os
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse, PlainTextResponse
from pydantic import BaseModel, Discriminator, RootModel, Tag

from prm.errors import Unavailable
from prm.scorers.ranking import Ranking, RankRequest, RunsToRank
from prm.scoring import ModelInfo, ScoreRequest, Scores, Served
from prm.text.messages import prompt_text
from prm_serve.routes.guard import ADMIN_ROUTE

router = APIRouter()

_MESSAGE_BYTES = len('{"role": "", "content": ""}')
_Failures = dict[int | str, dict[str, Any]]
_PINNED: _Failures = {409: {"description": "The request's `model_version` is not the one in service."}}
_NOT_SWAPPED: _Failures = {
    400: {"description": "The checkpoint cannot load or score. The old model stays in service."},
    403: {"description": "Swapping is off. It needs `PRM_ADMIN_KEY` and `serve.models_dir`."},
    404: {"description": "The models folder has no checkpoint of that name."},
}


def _kind_of_candidates(body: Any) -> str:
    match body:
        case {"candidates": [{"messages": _}, *_]}:
            return "runs"
    return "solutions"


class RankBody(RootModel[Any]):
    root: Annotated[
        Annotated[RankRequest, Tag("solutions")] | Annotated[RunsToRank, Tag("runs")],
        Discriminator(_kind_of_candidates),
    ]


class SwapRequest(BaseModel, use_attribute_docstrings=True):
    name: str
    """The name of a checkpoint's folder inside `serve.models_dir`."""


class Health(Served):
    status: str = "ok"
    """Always `ok`."""


class ReplicaStatus(BaseModel, use_attribute_docstrings=True):
    replica: int
    """The replica's number."""
    model_versions: list[str]
    """The checkpoints that it holds. During a swap there are two."""
    cache_bytes: int
    """The memory that its cache holds."""
    gpus: list[str]
    """The GPUs that it was given."""


class ServiceInfo(ModelInfo):
    replicas: list[ReplicaStatus]
    """The state of each replica that answers."""


@router.post("/v1/score", responses=_PINNED)
async def score(body: ScoreRequest, request: Request) -> Scores:
    """Score each step of each trace. An item that cannot be scored gets an `error`, and fails alone."""
    return await request.app.state.fleet.score(body.items, body.aggregate, body.model_version)


@router.post("/v1/rank", responses=_PINNED)
async def rank(given: RankBody, request: Request) -> Ranking:
    """Order the solutions of one problem, or an agent's runs, by reward, and let them vote on the answer."""
    state, body = request.app.state, given.root
    if isinstance(body, RankRequest):
        size = len(prompt_text(body.prompt)) + (
            0 if isinstance(body.prompt, str) else _MESSAGE_BYTES * len(body.prompt)
        )
        if size * len(body.candidates) > state.config.max_body_mb * 2**20:
            raise HTTPException(
                413,
                "The prompt, counted for each candidate, is over serve.max_body_mb. Send fewer candidates "
                "in each request.",
            )
    items = await asyncio.to_thread(body.items)
    scores = await state.fleet.score(items, body.aggregate, body.model_version)
    return await asyncio.to_thread(Ranking.of, body.voters(items), scores)


@router.get("/v1/model")
async def model(request: Request) -> ServiceInfo:
    """Describe the PRM in service, and its replicas."""
    fleet = request.app.state.fleet
    return ServiceInfo(replicas=await fleet.statuses(), **fleet.info.model_dump())


@router.post(ADMIN_ROUTE, responses=_NOT_SWAPPED)
async def swap(body: SwapRequest, request: Request) -> Served:
    """Swap in another checkpoint, and answer once every replica serves it. This needs the admin key."""
    state = request.app.state
    try:
        names = await asyncio.to_thread(os.listdir, state.config.models_dir)
    except OSError as error:
        raise HTTPException(404, f"The models folder cannot be read: {error.strerror}.") from None
    if body.name.startswith(".") or body.name not in names:
        raise HTTPException(404, "The models folder has no checkpoint of that name.")
    folder = (state.config.models_dir / body.name).resolve()  # a link may be moved on later
    # A swap goes on to its end even if its client leaves.
    return Served(model_version=await asyncio.shield(state.fleet.swap(str(folder), body.name)))


@router.get("/health")
async def health(request: Request) -> Health:
    """Answer 200 while a replica can score, and otherwise 503."""
    state = request.app.state
    if state.queue.draining or not await state.fleet.statuses():
        raise Unavailable("The service is stopping." if state.queue.draining else "No replica answers.")
    return Health(model_version=state.fleet.info.model_version)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Any:
    """Give the service's metrics, as text in Prometheus's format."""
    state = request.app.state
    state.metrics.samples.set(await state.policy.samples() if state.policy else 0)
    page = state.metrics.page(state.fleet.info.model_version, await state.fleet.statuses())
    return PlainTextResponse(page, media_type="text/plain; version=0.0.4")


@router.get("/", include_in_schema=False)
def page(request: Request) -> HTMLResponse:
    """Show a web page that scores a pasted solution. With a policy, it also shows a question's search."""
    config = request.app.state.config
    chat = config.model_dump(include={"methods", "max_candidates"}) | config.search.model_dump(
        include={"method", "n"}
    )
    text = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return HTMLResponse(text.replace("/*CHAT*/null", json.dumps(chat if config.policy else None)))
