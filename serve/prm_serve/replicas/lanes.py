"""Fair scoring. Requests of like size share a lane, first come, first served; and lanes run side by side.

So a small request never waits for a long trace, and a large one is never overtaken.
"""

import asyncio
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, takewhile

from prm.scorers.tagged import Tagged
from prm.scoring import Item
from prm_serve.config import AppConfig
from prm_serve.replicas.batching import ADMITTED_BATCHES, BatchReport, Outcomes, Work, score_together
from prm_serve.replicas.heartbeat import Heartbeat

# The most characters of a request in each lane but the last.
LIMITS = (2_000, 16_000)
LANES = len(LIMITS) + 1


def lane_of(items: Sequence[Item | Tagged]) -> int:
    sizes = takewhile(lambda size: size <= LIMITS[-1], accumulate(item.characters for item in items))
    return bisect_left(LIMITS, within[-1]) if len(within := [0, *sizes]) > len(items) else len(LIMITS)


class Lane:
    def __init__(self, config: AppConfig, report: Callable[[BatchReport], None]) -> None:
        self.budget, self._wait = ADMITTED_BATCHES * config.micro_batch_tokens, config.batch_wait_ms / 1000
        self._report, self.heartbeat = report, Heartbeat()
        # One thread each: neither a tokeniser nor a model may be used by two at once.
        self.encoding, self.inference = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._queue: deque[tuple[Work, asyncio.Future[Outcomes | Exception]]] = deque()
        self._running: asyncio.Task[None] | None = None

    async def score(self, work: Work) -> Outcomes | Exception:
        self._queue.append((work, reply := asyncio.get_running_loop().create_future()))
        if not self._running or self._running.done():
            self._running = asyncio.create_task(self._run())
        return await reply

    async def _run(self) -> None:
        while self._queue:
            if (first := self._queue[0][0]).size < self.budget:
                await asyncio.sleep(first.queued + self._wait - time.monotonic())
            if batch := self._take():
                scoring = self.inference.submit(
                    self.heartbeat.run, score_together, [work for work, _ in batch]
                )
                results, report = await asyncio.wrap_future(scoring)
                self._report(report)
                for (_, reply), result in zip(batch, results, strict=True):
                    if not reply.done():
                        reply.set_result(result)

    def _take(self) -> list[tuple[Work, asyncio.Future[Outcomes | Exception]]]:
        """From the front, as much as fits. Work whose client has left is dropped."""
        batch, room = [], self.budget
        while self._queue and self._queue[0][0].size <= room:
            if not (waiting := self._queue.popleft())[1].done():
                batch.append(waiting)
                room -= waiting[0].size
        return batch
