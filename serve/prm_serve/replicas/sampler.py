"""The policy, in a process of its own, so that sampling never holds up scoring."""

import asyncio
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prm.cluster import keep_replica_on_loopback
from prm.errors import ServiceError
from prm.policies.base import Completion, Request
from prm.policies.server import ServerPolicy
from prm.settings import derive_seed
from prm_serve.chat.request import PolicyInfo
from prm_serve.config import AppConfig
from prm_serve.replicas.replica import prepare_torch

# A caller is waiting, and its own client tries again too.
RETRIES = 2


class Sampler:
    def __init__(self, policy: str, config: AppConfig) -> None:
        keep_replica_on_loopback()
        logging.getLogger("prm.policies").setLevel(logging.ERROR)  # its warnings quote prompts
        sampling = config.sampling.but(max_new_tokens=config.max_completion_tokens)
        self._samples = 0
        self._policy: Any
        if config.has_local_policy:
            prepare_torch(config)
            from prm.policies.shared import SharedPolicy  # a server needs no torch here

            self._policy = SharedPolicy.load(policy, sampling.but(device=sampling.device or config.device))
            self._info = PolicyInfo(Path(policy).name if os.path.isabs(policy) else policy, False, True, [])
            return
        # Callers may ask for samples that are all alike.
        server = sampling.server.but(
            **{"retries": RETRIES} | sampling.server.given() | {"allow_repeats": True}
        )
        self._policy = remote = ServerPolicy(policy, sampling.but(server=server))
        if remote.continues:  # only a request shows whether it has /v1/completions
            remote.generate([Request("1 + 1", max_tokens=16)])
        self._info = PolicyInfo(
            remote.model, True, remote.continues, sorted({*remote.listed()} - {remote.model})
        )

    async def info(self) -> PolicyInfo:
        return self._info

    async def status(self) -> dict[str, Any]:
        return {"replica": 0, "samples": self._samples}

    async def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        self._samples += (count := sum(request.n for request in requests))
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    [group.create_task(self._sample(part)) for part in self._parts(one)] for one in requests
                ]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._samples -= count
        return [
            [replace(one.text_only(), message=one.message) for task in own for one in task.result()]
            for own in tasks
        ]

    def _parts(self, request: Request) -> list[Request]:
        """A server is asked for each sample alone, so that a failure costs only that one."""
        if not self._info.is_server:
            return [request]
        return [replace(request, n=1, seed=derive_seed(request.seed, sample)) for sample in range(request.n)]

    async def _sample(self, request: Request) -> list[Completion]:
        try:
            return await self._policy.sample(request) or _failed(
                ServiceError("The server's reply holds no completion.")
            )
        except ServiceError as error:
            return _failed(error)


def _failed(error: ServiceError) -> list[Completion]:
    return [Completion("", "length", failure=error)]
