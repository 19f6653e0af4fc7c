"""The policy as the gateway sees it, and the limit on searches at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from prm.errors import Unavailable
from prm.policies.base import Completion, Request
from prm_serve.chat.request import PolicyInfo
from prm_serve.config import AppConfig
from prm_serve.routes.metrics import Metrics

if TYPE_CHECKING:
    from prm_serve.replicas.calls import ReplicaCalls


class PolicyCalls:
    info: PolicyInfo

    def __init__(self, calls: "ReplicaCalls", config: AppConfig, metrics: Metrics) -> None:
        self._calls, self.config, self._searches = calls, config, 0
        metrics.searches.set_function(lambda: self._searches)

    async def start(self) -> None:
        self.info = await self._calls.ask("info", 0)

    async def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        return await self._calls.while_alive(self._calls.ask("sample", 0, requests))

    async def samples(self) -> int:
        """Those that are being written, or wait for that."""
        return sum(status["samples"] for status in await self._calls.statuses())

    @contextmanager
    def admitting(self, searches: int) -> Iterator[None]:
        if self._searches and self._searches + searches > self.config.max_searches:
            raise Unavailable(
                "Too many searches are under way. Try again shortly, or raise serve.max_searches."
            )
        self._searches += searches
        try:
            yield
        finally:
            self._searches -= searches
