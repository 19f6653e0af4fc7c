"""A local policy that many callers share: samples join the running batch, and leave with their caller."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from queue import SimpleQueue

from prm.errors import PRMError
from prm.policies.base import Completion, Request
from prm.policies.decoding import PagedDecoder
from prm.policies.local import MOST_AT_ONCE, SKIPPED, LocalPolicy, _Row


@dataclass(eq=False)
class _Job:
    request: Request
    reply: Future[list[Completion]] = field(default_factory=Future)
    completions: dict[int, Completion] = field(default_factory=dict)

    def end(self, result: list[Completion] | Exception) -> None:
        with suppress(InvalidStateError):  # its caller has left
            self.reply.set_exception(result) if isinstance(result, Exception) else self.reply.set_result(
                result
            )


class SharedPolicy(LocalPolicy):
    """One thread owns the model and the tokeniser. Samples start in the order of their requests."""

    continues = True

    async def sample(self, request: Request) -> list[Completion]:
        self._inbox.put(job := _Job(request))
        return await asyncio.wrap_future(job.reply)

    @cached_property
    def _inbox(self) -> SimpleQueue[_Job]:
        inbox = SimpleQueue[_Job]()
        threading.Thread(target=self._work, args=[inbox], daemon=True).start()
        return inbox

    def _work(self, inbox: SimpleQueue[_Job]) -> None:
        self.model.eval()
        backlog, running = deque[tuple[_Row, _Job]](), dict[_Row, _Job]()
        while True:
            if not backlog:
                self._accept(inbox.get(), backlog)
            try:
                self._decode_paged(inbox, backlog, running)
                self._decode_plain(backlog, running)
            except Exception as error:  # such as too little memory; those that wait are still served
                for job in running.values():
                    job.end(PRMError(f"Sampling failed: {error!r}"))
            finally:
                running.clear()
                self._backbone.release()

    def _accept(self, job: _Job, backlog: deque[tuple[_Row, _Job]]) -> None:
        try:
            rows = self._rows(job.request, 0)
        except Exception as error:  # such as a chat template that refuses the prompt
            return job.end(error)
        backlog.extend((row, job) for row in rows)
        if not rows:
            job.end([SKIPPED] * job.request.n)

    def _decode_paged(
        self, inbox: SimpleQueue[_Job], backlog: deque[tuple[_Row, _Job]], running: dict[_Row, _Job]
    ) -> None:
        """Until nothing runs, and the next row cannot take the prefix tree."""
        waiting, most = deque[_Row](), self.config.batch_size or MOST_AT_ONCE

        def admit() -> None:
            for _ in range(inbox.qsize()):
                self._accept(inbox.get(), backlog)
            size = self._paged_size([*running, backlog[0][0]]) if backlog else 0
            while backlog and len(running) < size and self._is_paged(backlog[0][0]):
                row, job = backlog.popleft()
                if not job.reply.done():
                    running[row] = job
                    waiting.append(row)

        admit()
        for finished in self._sample(PagedDecoder(self.cache), waiting, most, most - 1):
            self._hand_out(finished, running)
            admit()

    def _decode_plain(self, backlog: deque[tuple[_Row, _Job]], running: dict[_Row, _Job]) -> None:
        """No row can join such a batch once it runs."""
        while backlog and not self._is_paged(backlog[0][0]) and len(running) < self.config.fewest_at_once:
            row, job = backlog.popleft()
            if not job.reply.done():
                running[row] = job
        self._backbone.release()
        for finished in self._sample(*self._plain_batches(list(running))):
            self._hand_out(finished, running)

    def _hand_out(self, finished: list[_Row], running: dict[_Row, _Job]) -> None:
        for row in finished:
            job = running.pop(row)
            try:
                job.completions[row.sample] = self._completion(row)
            except Exception as error:  # such as tool calls in a form that we cannot read
                job.end(error)
            if len(job.completions) == job.request.n:
                job.end([job.completions[sample] for sample in range(job.request.n)])
        for row, job in running.items():
            if job.reply.done():  # its caller has left, so the next token is its last
                row.room = len(row.ids) + 1
