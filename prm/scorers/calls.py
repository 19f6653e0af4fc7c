"""What a client sends, and what it makes of the answers. Both clients follow these plans, and do the I/O."""

import json
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel

from prm.addresses import Endpoint, pause_after
from prm.errors import AuthError, InputError, Refused, ServiceError, Unavailable, VersionGone
from prm.scorers.ranking import Candidates, Ranking, rank_request
from prm.scoring import Aggregate, Items, ModelInfo, Scores, Served, as_items

R = TypeVar("R", bound=BaseModel)
T = TypeVar("T")

CHUNK_ITEMS = 512
CHUNK_BYTES = 4 * 2**20
RETRIED = {408, 429, 500, 502, 503, 504}
API_KEY_VARIABLE, ADMIN_KEY_VARIABLE = "PRM_API_KEY", "PRM_ADMIN_KEY"


@dataclass(frozen=True)
class Send:
    pause: float  # seconds to wait first
    request: dict[str, Any]  # for httpx


# It yields what to send, is given the response or the failure to get one, and returns the result.
CallSteps = Generator[Send, httpx.Response | httpx.RequestError, T]


class Calls:
    def __init__(self, url: str, api_key: str | None, admin_key: str | None, retries: int) -> None:
        self._at = Endpoint.of(url, "A service's URL looks like http://127.0.0.1:8000.")
        self._api_key = api_key or self._at.key or os.environ.get(API_KEY_VARIABLE)
        self._admin_key, self._retries = admin_key, max(0, retries)
        if not all(key.isascii() and key.isprintable() for key in filter(None, [self._api_key, admin_key])):
            raise InputError(
                "A key has characters that no HTTP header can carry. Check it for line breaks and "
                "non-ASCII characters."
            )
        self._service = f"The service at {self._at.host}"

    def connection(self, timeout: float) -> dict[str, Any]:
        """The settings of an httpx client."""
        return {
            "base_url": self._at.url,
            "params": self._at.query,
            "timeout": httpx.Timeout(timeout, connect=min(timeout, 10), pool=None),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64),
            **self._at.transport(),
        }

    def score(self, items: Items, aggregate: Aggregate, model_version: str | None) -> CallSteps[Scores]:
        # Escaped JSON carries even a lone surrogate, which then fails as one item and not as the call.
        rows = [json.dumps(item.model_dump(exclude_none=True)) for item in as_items(items, aggregate)]
        for _ in range(0 if model_version else self._retries):
            try:
                return (yield from self._score(rows, aggregate, None))
            except VersionGone:
                continue  # a swap came between two chunks, and all must be from one model
        return (yield from self._score(rows, aggregate, model_version))

    def rank(
        self, prompt: Any, candidates: Candidates, aggregate: Aggregate, model_version: str | None
    ) -> CallSteps[Ranking]:
        request = rank_request(prompt, candidates, aggregate)
        request.model_version = model_version
        return self._call(
            "/v1/rank", json.dumps(request.model_dump(exclude_none=True)), Ranking, self._api_key
        )

    def info(self) -> CallSteps[ModelInfo]:
        return self._call("/v1/model", None, ModelInfo, self._api_key)

    def swap(self, name: str) -> CallSteps[Served]:
        if not self._admin_key:
            raise InputError("Swapping needs the service's admin key: Client(url, admin_key=...).")
        return self._call("/v1/admin/model", json.dumps({"name": name}), Served, self._admin_key)

    def _score(self, rows: list[str], aggregate: Aggregate, version: str | None) -> CallSteps[Scores]:
        parts: list[Scores] = []
        for chunk in _chunks(rows):
            pin = json.dumps(parts[0].model_version if parts else version)
            body = f'{{"items": [{", ".join(chunk)}], "aggregate": "{aggregate}", "model_version": {pin}}}'
            parts.append((yield from self._call("/v1/score", body, Scores, self._api_key)))
            if len(parts[-1]) != len(chunk):
                raise ServiceError(f"{self._service} gave {len(parts[-1])} results for {len(chunk)} items.")
        for part in parts[1:]:
            parts[0].results += part.results
            parts[0].usage += part.usage
        return parts[0]

    def _call(self, path: str, body: str | None, reply: type[R], key: str | None) -> CallSteps[R]:
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key.strip()}"} if key else {}
        )
        request = {
            "method": "GET" if body is None else "POST",
            "url": path,
            "content": body,
            "headers": headers,
        }
        pause = 0.0
        for attempt in range(self._retries + 1):
            response = yield Send(pause, request)
            pause = pause_after(attempt, 0.5, response if isinstance(response, httpx.Response) else None)
            if isinstance(response, httpx.RequestError):
                error: ServiceError = Unavailable(
                    f"{self._service} could not be reached: {response!r}. Check the URL, and that `prm "
                    "serve` is running there."
                )
            elif response.status_code == 200:
                try:
                    return reply.model_validate_json(response.content)
                except ValueError:
                    message = (
                        f"{self._service} is not a scoring service: its reply has another format. Give the "
                        "URL of `prm serve`, or for a chat model's server, write critic:URL."
                    )
                    raise ServiceError(message, 200) from None
            else:
                if not isinstance(error := self._refusal(response), Unavailable):
                    break
        raise error

    def _refusal(self, response: httpx.Response) -> ServiceError:
        status = response.status_code
        kinds = {401: AuthError, 403: AuthError, 409: VersionGone} | dict.fromkeys(RETRIED, Unavailable)
        if status == 404 and "/-/routes" in response.text:  # Ray Serve listens before its application is up
            kinds[404] = Unavailable
        said = self._at.quote(response.text, self._api_key, self._admin_key)
        return kinds.get(status, Refused)(f"{self._service} answered {status}: {said}", status)


def _chunks(rows: list[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for row in rows:
        if chunk and (len(chunk) == CHUNK_ITEMS or size + len(row) > CHUNK_BYTES):
            yield chunk
            chunk, size = [], 0
        chunk.append(row)
        size += len(row)
    yield chunk
