"""All the replicas as one scorer: routing by prompt, and swapping the model."""

import asyncio
import posixpath
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prm.errors import InputError, PRMError, Unavailable, VersionGone
from prm.scorers.tagged import Tagged
from prm.scoring import Aggregate, Failed, Item, ModelInfo, Scores
from prm.text.messages import prompt_text
from prm_serve.replicas.batching import Outcomes
from prm_serve.replicas.pointer import Pointer, Source
from prm_serve.routes.metrics import Metrics
from prm_serve.routes.request_log import RequestLog, details, tokens_used

if TYPE_CHECKING:
    from prm_serve.replicas.calls import ReplicaCalls

TIDY_SECONDS = 10


@dataclass(frozen=True)
class Held:
    source: Source
    info: ModelInfo


class Fleet:
    info: ModelInfo

    def __init__(self, calls: "ReplicaCalls", pointer: Pointer, metrics: Metrics, log: RequestLog) -> None:
        self._calls, self._pointer, self._metrics, self._log = calls, pointer, metrics, log
        self._source = pointer.read()
        self._in_flight: Counter[str] = Counter()
        self._swapping = asyncio.Lock()

    async def start(self) -> None:
        self._adopt(*await self._calls.ask("load", 0, self._source))
        self._tidying = asyncio.create_task(self._keep_tidy())

    @contextmanager
    def holding(self) -> Iterator[Held]:
        """The model in service, which a swap leaves loaded until the block ends."""
        held = Held(self._source, self.info)
        self._in_flight[held.info.model_version] += 1
        try:
            yield held
        finally:
            self._in_flight -= Counter([held.info.model_version])

    async def score(
        self, items: Sequence[Item | Tagged], aggregate: Aggregate = "min", pinned: str | None = None
    ) -> Scores:
        if pinned not in (None, self.info.model_version):
            raise VersionGone(
                f"That model_version is gone; the service now has {self.info.model_version}. Ask for that "
                "version, or for none."
            )
        with self.holding() as held:
            return await self.score_with(held, aggregate, items)

    async def score_with(self, held: Held, aggregate: Aggregate, items: Sequence[Item | Tagged]) -> Scores:
        source, version = held.source, held.info.model_version
        try:
            groups = await asyncio.to_thread(self._group, items)
            async with asyncio.TaskGroup() as tasks:
                parts = {
                    group: tasks.create_task(
                        self._score(group, source, [items[i] for i in numbers], aggregate)
                    )
                    for group, numbers in groups.items()
                }
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        outcomes = {
            i: one for g, numbers in groups.items() for i, one in zip(numbers, parts[g].result(), strict=True)
        }
        scores = Scores.collect(version, [outcomes[number] for number in range(len(items))])
        failed = sum(isinstance(result, Failed) for result in scores)
        known = details.get({})  # a search scores many times
        known |= {"model_version": version, "items": known.get("items", 0) + len(items)}
        known["failed"] = known.get("failed", 0) + failed
        tokens_used.get(Counter())["scored"] += scores.usage.tokens
        return scores

    def serves(self, name: str) -> bool:
        names = self.info.name, self.info.model_version, self._source.model, self._source.given
        return posixpath.normpath(name) in map(posixpath.normpath, filter(None, names))

    async def swap(self, folder: str, name: str) -> str:
        """Every replica loads it beside the old model, which goes when its last request is answered."""
        async with self._swapping:
            try:
                # One replica first: a bad checkpoint stops there, and the version becomes known.
                source, info = await self._calls.while_alive(
                    self._calls.ask("load", 0, Source(folder, given=name))
                )
                await self._calls.everywhere("load", source)
                old = self.info.model_version
                self._adopt(source, info)
                self._metrics.swaps.inc()
                self._log.write("swap", model=info.name, model_version=info.model_version, replaced=old)
                while old != info.model_version and self._in_flight[old]:
                    await asyncio.sleep(0.05)
            finally:
                with suppress(PRMError):  # `_keep_tidy` tries again
                    await self._calls.everywhere("keep_only", self.info.model_version)
        return info.model_version

    async def statuses(self) -> list[dict[str, Any]]:
        return await self._calls.statuses()

    async def _keep_tidy(self) -> None:
        """A replica that started during a swap, or whose gateway died in one, holds a model too many."""
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            if any(one["model_versions"] != [self.info.model_version] for one in await self.statuses()):
                async with self._swapping:
                    with suppress(PRMError):
                        await self._calls.everywhere("keep_only", self.info.model_version)
                        await self._calls.everywhere("load", self._source)

    def _adopt(self, source: Source, info: ModelInfo) -> None:
        self._pointer.write(source)
        self._source, self.info = source, info

    def _group(self, items: Sequence[Item | Tagged]) -> dict[int, list[int]]:
        """The items' numbers by group, with equal prompts side by side."""
        prompts = (item.prompt if isinstance(item, Tagged) else prompt_text(item.prompt) for item in items)
        hashes = [zlib.crc32(prompt.encode(errors="replace")) for prompt in prompts]
        groups: dict[int, list[int]] = {}
        for number in sorted(range(len(items)), key=hashes.__getitem__):
            groups.setdefault(hashes[number] % self._calls.groups, []).append(number)
        return groups

    async def _score(
        self, group: int, source: Source, items: list[Item | Tagged], aggregate: Aggregate
    ) -> Outcomes:
        try:
            reply = await self._calls.while_alive(self._calls.ask("score", group, source, items, aggregate))
        except InputError as error:  # a late replica could not load the model: no fault of this request
            raise Unavailable(str(error)) from None
        self._metrics.scored(reply.replica, reply.outcomes, reply.batches, reply.cache_hits)
        return reply.outcomes
