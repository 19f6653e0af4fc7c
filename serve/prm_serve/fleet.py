"""All the replicas as one scorer: routing by prompt, riding out a replica's death, and swapping the model."""

import asyncio
import contextvars
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException

from prm.data.records import prompt_text
from prm.errors import InputError, PRMError, Unavailable, VersionGone
from prm.scoring import Aggregate, Item, ModelInfo, Scores
from prm_serve.batching import Outcomes
from prm_serve.metrics import Metrics
from prm_serve.pointer import Pointer, Source
from prm_serve.tagged import Tagged

# Prompts are routed in so many groups for each replica: enough to share out, few enough to be cheap.
GROUPS_A_REPLICA = 32
# A request that kills replicas must not kill them for ever.
TRIES = 3
STATUS_SECONDS = 10


class Fleet:
    info: ModelInfo

    def __init__(self, replicas: Any, pointer: Pointer, most: int, metrics: Metrics) -> None:
        self._replicas, self._pointer, self._metrics = replicas, pointer, metrics
        self._handle = cache(
            lambda method, group: replicas.options(method_name=method, session_id=str(group))
        )
        self._groups = GROUPS_A_REPLICA * most if most > 1 else 1
        self._source = pointer.read()
        self._in_flight: Counter[str] = Counter()
        self._swapping = asyncio.Lock()

    async def start(self) -> None:
        self._adopt(self._source, await self._ask("load", 0, self._source))

    async def score(
        self, items: Sequence[Item | Tagged], aggregate: Aggregate = "min", pinned: str | None = None
    ) -> Scores:
        source, version = self._source, self.info.model_version
        if pinned not in (None, version):
            raise VersionGone(f"That model_version is gone; the service now has {version}.")
        self._in_flight[version] += 1
        try:
            groups = self._group(items) if len(items) < 16 else await asyncio.to_thread(self._group, items)
            async with asyncio.TaskGroup() as tasks:
                parts = {
                    group: tasks.create_task(
                        self._score(group, source, [items[i] for i in numbers], aggregate)
                    )
                    for group, numbers in groups.items()
                }
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._in_flight -= Counter([version])
        outcomes = {
            i: one for g, numbers in groups.items() for i, one in zip(numbers, parts[g].result(), strict=True)
        }
        return Scores.collect(version, [outcomes[number] for number in range(len(items))])

    async def swap(self, folder: str) -> str:
        """Every replica loads it beside the old model, which goes when its last request is answered."""
        async with self._swapping:
            try:
                # One replica first: a bad checkpoint stops there, and the version becomes known.
                info = await self._ask("load", 0, Source(folder))
                source = Source(folder, info.model_version)
                for reply in await self._everywhere("load", source):
                    if isinstance(reply, Exception) and not isinstance(reply, RayActorError):
                        raise _own(reply)
                old = self.info.model_version
                self._adopt(source, info)
                self._metrics.swaps.inc()
                while old != info.model_version and self._in_flight[old]:
                    await asyncio.sleep(0.05)
            finally:
                await self._everywhere("keep_only", self.info.model_version)
        return info.model_version

    async def statuses(self) -> list[dict[str, Any]]:
        """Of the replicas that answer."""
        try:
            replies = await asyncio.wait_for(self._everywhere("status"), STATUS_SECONDS)
        except TimeoutError:
            return []
        return sorted((reply for reply in replies if isinstance(reply, dict)), key=lambda one: one["replica"])

    def _adopt(self, source: Source, info: ModelInfo) -> None:
        source = replace(source, version=info.model_version)
        self._pointer.write(source)
        self._source, self.info = source, info

    def _group(self, items: Sequence[Item | Tagged]) -> dict[int, list[int]]:
        """The items' numbers by group, with equal prompts side by side."""
        prompts = [item.prompt if isinstance(item, Tagged) else prompt_text(item.prompt) for item in items]
        hashes = {prompt: zlib.crc32(prompt.encode(errors="replace")) for prompt in set(prompts)}
        groups: dict[int, list[int]] = {}
        for number in sorted(range(len(items)), key=lambda number: hashes[prompts[number]]):
            groups.setdefault(hashes[prompts[number]] % self._groups, []).append(number)
        return groups

    async def _score(
        self, group: int, source: Source, items: list[Item | Tagged], aggregate: Aggregate
    ) -> Outcomes:
        try:
            reply = await self._ask("score", group, source, items, aggregate)
        except InputError as error:  # a late replica could not load the model: no fault of this request
            raise Unavailable(str(error)) from None
        self._metrics.scored(reply.replica, reply.outcomes, reply.batches)
        return reply.outcomes

    async def _ask(self, method: str, group: int, *arguments: object) -> Any:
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
        raise Unavailable("No replica could take the request.")

    async def _everywhere(self, method: str, *arguments: object) -> list[Any]:
        try:
            return list(
                await self._replicas.broadcast(method, *arguments).results_async(return_exceptions=True)
            )
        except RayServeException:  # none is alive
            return []


def _own(error: Exception) -> PRMError:
    """A replica's error, without the traceback that Ray wraps it in."""
    cause = getattr(error, "cause", error)
    return type(cause)(str(cause)) if type(cause) in (InputError, PRMError) else PRMError(repr(cause))
