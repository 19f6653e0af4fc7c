"""The gateway's calls to the replicas, some of which may be dead or silent."""

import asyncio
import contextvars
from collections.abc import Awaitable
from functools import cache
from typing import Any, TypeVar

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException

from prm.errors import InputError, PRMError, Unavailable
from prm_serve.config import AppConfig
from prm_serve.routes.metrics import Metrics

T = TypeVar("T")

# Prompts are routed in so many groups for each replica: enough to share out, few enough to be cheap.
GROUPS_A_REPLICA = 32
# A request that kills replicas must not kill them for ever.
TRIES = 3
STATUS_SECONDS = 5


class ReplicaCalls:
    def __init__(self, replicas: Any, config: AppConfig, metrics: Metrics) -> None:
        self._replicas, self._outage_seconds, self._metrics = replicas, config.outage_seconds, metrics
        self._handle = cache(
            lambda method, group: replicas.options(method_name=method, session_id=str(group))
        )
        self.groups = GROUPS_A_REPLICA * config.max_replicas if config.max_replicas > 1 else 1
        self._census: asyncio.Task[list[dict[str, Any]]] | None = None

    async def ask(self, method: str, group: int, *arguments: object) -> Any:
        """Call the group's replica. Ray waits without end for one to be alive: see `while_alive`."""
        for _ in range(TRIES):
            # Calls made in one request's context share its id, and the router would lose all but the first.
            response = contextvars.Context().run(self._handle(method, group).remote, *arguments)
            try:
                return await response
            except asyncio.CancelledError:
                response.cancel()
                raise
            except (RayActorError, RayServeException):
                self._metrics.retries.inc()
                await asyncio.sleep(0.2)  # for the router to learn of it
            except RayError as error:
                raise _own(error) from None
        raise Unavailable("No replica could take the request. Try again shortly.")

    async def while_alive(self, call: Awaitable[T]) -> T:
        """Wait for a call however long it takes, unless no replica answers."""
        task = asyncio.ensure_future(call)
        try:
            while not (await asyncio.wait([task], timeout=self._outage_seconds))[0]:
                if not await self.statuses() and not task.done():
                    raise Unavailable("No replica answers. Try again shortly.")
            return task.result()
        finally:
            task.cancel()

    async def everywhere(self, method: str, *arguments: object) -> list[Any]:
        """The replies of the replicas that are alive."""
        try:
            replies = await self._replicas.broadcast(method, *arguments).results_async(return_exceptions=True)
        except RayServeException:  # none is
            return []
        for reply in replies:
            if isinstance(reply, Exception) and not isinstance(reply, RayActorError):
                raise _own(reply)
        return [reply for reply in replies if not isinstance(reply, BaseException)]

    async def statuses(self) -> list[dict[str, Any]]:
        """Of the replicas that answer. Callers that overlap share one round of calls."""
        if not self._census or self._census.done():
            self._census = asyncio.create_task(self._count(), context=contextvars.Context())
        return await asyncio.shield(self._census)

    async def _count(self) -> list[dict[str, Any]]:
        try:
            replies = await asyncio.wait_for(self.everywhere("status"), STATUS_SECONDS)
        except (TimeoutError, PRMError):  # a broadcast waits for all, so one silent replica hides the rest
            calls = [asyncio.wait_for(self.ask("status", g), STATUS_SECONDS) for g in range(self.groups)]
            replies = await asyncio.gather(*calls, return_exceptions=True)
        found = {reply["replica"]: reply for reply in replies if isinstance(reply, dict)}
        return [found[rank] for rank in sorted(found)]


def _own(error: Exception) -> PRMError:
    """A replica's error, without the traceback that Ray wraps it in."""
    cause = getattr(error, "cause", error)
    kind = InputError if type(cause) is InputError else PRMError
    return kind(str(cause) if isinstance(cause, PRMError) else repr(cause))
