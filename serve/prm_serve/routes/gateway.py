"""The deployment that takes HTTP. It holds no model, so it answers at once however busy the replicas are."""

from typing import Any

from fastapi import FastAPI

from prm.cluster import keep_replica_on_loopback
from prm_serve.config import AppConfig
from prm_serve.replicas.calls import ReplicaCalls
from prm_serve.replicas.fleet import Fleet
from prm_serve.replicas.pointer import Pointer
from prm_serve.replicas.policy_calls import PolicyCalls
from prm_serve.routes.api import make_api
from prm_serve.routes.guard import Queue
from prm_serve.routes.keys import Keys
from prm_serve.routes.metrics import Metrics
from prm_serve.routes.request_log import RequestLog


class Gateway:
    async def __init__(  # type: ignore[misc]
        self,
        replicas: Any,
        sampler: Any,
        pointer: Pointer,
        config: AppConfig,
        keys: Keys,
        log_collected: bool,
    ) -> None:
        keep_replica_on_loopback()
        metrics, self._log = Metrics(), RequestLog(log_collected)
        fleet = Fleet(ReplicaCalls(replicas, config, metrics), pointer, metrics, self._log)
        self._queue = Queue(config, metrics)
        policy = PolicyCalls(ReplicaCalls(sampler, config, metrics), config, metrics) if sampler else None
        self._api = make_api(fleet, keys, self._queue, metrics, self._log, policy)
        await fleet.start()
        if policy:
            config.cutting_as(fleet.info.split)  # refuses a rule that is not the PRM's
            await policy.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    async def log_lines(self) -> list[str]:
        return self._log.take()

    async def drain(self) -> None:
        """Refuse new requests, and return when those in flight are answered."""
        await self._queue.drain()
