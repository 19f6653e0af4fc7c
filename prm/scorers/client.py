"""The HTTP clients of the scoring service. They need neither torch nor Ray."""

import asyncio
import time
from typing import Any, Self

import httpx

from prm.scorers.base import StepScorer
from prm.scorers.calls import Calls, CallSteps, T
from prm.scorers.ranking import Candidates, Ranking
from prm.scoring import Aggregate, Items, ModelInfo, Scores

# httpx's pool slows down with the square of the requests that wait in it.
CONCURRENT_REQUESTS = 64


class Client(StepScorer):
    """Safe to share between threads. The API key may also be in the URL's user part, or in PRM_API_KEY."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = 600.0,
        retries: int = 6,
    ) -> None:
        self._calls = Calls(url, api_key, admin_key, retries)
        self._http = httpx.Client(**self._calls.connection(timeout))

    def score(
        self, items: Items, aggregate: Aggregate = "min", *, model_version: str | None = None
    ) -> Scores:
        """Score the items, all with one model: the one in service, or else `model_version`."""
        return self._follow(self._calls.score(items, aggregate, model_version))

    def rank(
        self,
        prompt: Any,
        candidates: Candidates,
        aggregate: Aggregate = "min",
        *,
        model_version: str | None = None,
    ) -> Ranking:
        """Choose among solutions of one problem: by the best reward, and by a vote weighted with rewards."""
        return self._follow(self._calls.rank(prompt, candidates, aggregate, model_version))

    def info(self) -> ModelInfo:
        return self._follow(self._calls.info())

    def swap(self, name: str) -> str:
        """Have every replica serve the checkpoint `name` of the models folder. Returns its version."""
        return self._follow(self._calls.swap(name)).model_version

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self, plan: CallSteps[T]) -> T:
        answer: Any = None
        while True:
            try:
                send = plan.send(answer)
            except StopIteration as end:
                return end.value
            time.sleep(send.pause)
            try:
                answer = self._http.request(**send.request)
            except httpx.RequestError as error:
                answer = error


class AsyncClient:
    """`Client`, to be awaited. Use it from one event loop."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = 600.0,
        retries: int = 6,
    ) -> None:
        self._calls = Calls(url, api_key, admin_key, retries)
        self._http = httpx.AsyncClient(**self._calls.connection(timeout))
        self._slots = asyncio.Semaphore(CONCURRENT_REQUESTS)

    async def score(
        self, items: Items, aggregate: Aggregate = "min", *, model_version: str | None = None
    ) -> Scores:
        return await self._follow(self._calls.score(items, aggregate, model_version))

    async def rank(
        self,
        prompt: Any,
        candidates: Candidates,
        aggregate: Aggregate = "min",
        *,
        model_version: str | None = None,
    ) -> Ranking:
        return await self._follow(self._calls.rank(prompt, candidates, aggregate, model_version))

    async def info(self) -> ModelInfo:
        return await self._follow(self._calls.info())

    async def swap(self, name: str) -> str:
        return (await self._follow(self._calls.swap(name))).model_version

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _follow(self, plan: CallSteps[T]) -> T:
        answer: Any = None
        async with self._slots:  # held through the pauses, so that a busy service gets no new work
            while True:
                try:
                    send = plan.send(answer)
                except StopIteration as end:
                    return end.value
                await asyncio.sleep(send.pause)
                try:
                    answer = await self._http.request(**send.request)
                except httpx.RequestError as error:
                    answer = error
