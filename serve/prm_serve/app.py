"""The Ray Serve application and its routes."""

import asyncio
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import ray
from fastapi import FastAPI, Header, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from ray import serve

from prm.errors import InputError
from prm.model.config import ScorerConfig
from prm.model.folders import content_hash
from prm.scoring import Failed, ScoreRequest, Scores, Served
from prm_serve.batching import ADMITTED_BATCHES, Work, score_together
from prm_serve.config import ServeConfig
from prm_serve.swapping import AdminKey, Pointer

if TYPE_CHECKING:
    from prm.model.scorer import Scorer

APP_NAME = "prm"

# FastAPI's documentation pages load scripts from other hosts.
api = FastAPI(title="stepwise-prm", docs_url=None, redoc_url=None)


class SwapRequest(BaseModel):
    name: str


@api.exception_handler(RequestValidationError)
async def _invalid_body(_: Request, error: RequestValidationError) -> Response:
    # The default reply echoes the input, which may be huge or not even encodable.
    detail = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in error.errors()[:20]]
    return Response(json.dumps({"detail": detail}), 422, media_type="application/json")


@api.exception_handler(Exception)
async def _our_fault(_: Request, error: Exception) -> Response:
    return Response(json.dumps({"detail": repr(error)}), 500, media_type="application/json")


@serve.deployment(max_ongoing_requests=256, max_constructor_retry_count=1)
@serve.ingress(api)
class Service:
    def __init__(self, pointer: Pointer, config: ServeConfig, admin_key: AdminKey | None) -> None:
        import torch

        if config.threads:
            torch.set_num_threads(config.threads)
        self._pointer, self._config, self._admin_key = pointer, config, admin_key
        self._scorer = self._load(pointer.read())
        self._swapping = asyncio.Lock()
        # One thread each: neither a tokeniser nor a model may be used by two at once.
        self._encoding, self._inference = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._score_batch.set_max_batch_size(ADMITTED_BATCHES * config.batch_tokens)
        self._score_batch.set_batch_wait_timeout_s(config.batch_wait_ms / 1000)

    @api.get("/health")
    async def health(self) -> dict[str, str]:
        return {"status": "ok", "model_version": self._scorer.version}

    @api.post("/v1/score")
    async def score(self, request: ScoreRequest) -> Scores:
        scorer = self._scorer
        if request.model_version not in (None, scorer.version):
            raise HTTPException(409, f"That model_version is gone; the service now has {scorer.version}.")
        entries = await asyncio.wrap_future(self._encoding.submit(list, map(scorer.encode, request.items)))
        return await self._score_batch(Work(scorer, entries, request.aggregate))

    @api.post("/v1/admin/model")
    async def swap(self, request: SwapRequest, authorization: Annotated[str, Header()] = "") -> Served:
        if self._admin_key is None or self._config.models_dir is None:
            raise HTTPException(403, "Swapping is off. It needs PRM_ADMIN_KEY and serve.models_dir.")
        if not self._admin_key.opens(authorization):
            raise HTTPException(401, "The admin key is missing or wrong.")
        if request.name.startswith(".") or request.name not in os.listdir(self._config.models_dir):
            raise HTTPException(404, "The models folder has no checkpoint of that name.")
        folder = self._config.models_dir / request.name
        async with self._swapping:
            try:
                # Loading is the check: a bad checkpoint stops here, before anything has changed.
                scorer = await asyncio.to_thread(self._load, folder)
            except InputError as error:
                raise HTTPException(400, str(error)) from None
            self._pointer.write(folder)
            self._scorer = scorer
        await serve.get_app_handle(APP_NAME).broadcast("follow_pointer").results_async()
        return Served(model_version=scorer.version)

    async def follow_pointer(self) -> None:
        async with self._swapping:
            folder = self._pointer.read()
            if await asyncio.to_thread(content_hash, folder) != self._scorer.version:
                self._scorer = await asyncio.to_thread(self._load, folder)

    @serve.batch(batch_size_fn=lambda batch: sum(work.size for work in batch))
    async def _score_batch(self, batch: list[Work]) -> list[Scores]:
        return await asyncio.wrap_future(self._inference.submit(score_together, batch))

    def _load(self, folder: Path) -> "Scorer":
        from prm.model.scorer import Scorer

        scorer = Scorer.load(folder, **self._config.model_dump(include=set(ScorerConfig.model_fields)))
        if isinstance(trial := scorer.score([{"prompt": "1", "steps": ["1"]}])[0], Failed):
            raise InputError(f"{folder} cannot score: {trial.error.message}")
        scorer.cache.clear()
        return scorer


def build(pointer: Pointer, config: ServeConfig, admin_key: str | None) -> Any:
    gpus = ray.cluster_resources().get("GPU", 0)
    resources = {"num_cpus": 0, "num_gpus": 1 / math.ceil(config.replicas / gpus) if gpus else 0}
    deployment = Service.options(num_replicas=config.replicas, ray_actor_options=resources)  # type: ignore[attr-defined]
    return deployment.bind(pointer, config, AdminKey(admin_key) if admin_key else None)
