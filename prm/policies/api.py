"""HTTP calls to an OpenAI-compatible server: so many at once, and tried again after a passing failure."""

import asyncio
import os
import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx

from prm.addresses import Endpoint, pause_after
from prm.errors import InputError, ServiceError
from prm.policies.base import ServerConfig

RETRIED = {408, 409, 429, 500, 502, 503, 504, 520, 522, 524, 529}
_CONTEXT_FULL = re.compile(r"[Cc]ontext size has been exceeded|KV cache is full|space in the KV cache")
# After a full context, one more request may run at once for every so many rounds that have fitted.
CALM_ROUNDS = 8
_EXAMPLE = "A server's URL looks like http://127.0.0.1:8000/v1."


def key_variable(url: str, config: ServerConfig) -> str | None:
    """The variable that holds this server's key. OpenAI's goes only to the server that it is for."""
    if config.api_key_env:
        return config.api_key_env
    ours, theirs = Endpoint.of(url, _EXAMPLE).url, httpx.URL("https://api.openai.com")
    if base := os.environ.get("OPENAI_BASE_URL"):
        theirs = Endpoint.of(base, "OPENAI_BASE_URL is not a URL.").url
    return "OPENAI_API_KEY" if (ours.scheme, ours.netloc) == (theirs.scheme, theirs.netloc) else None


class ContextFull(ServiceError):
    """The server's context does not hold this request, even alone."""


class Unreachable(ServiceError):
    """The server gave no answer at all, in any try."""


class Api:
    def __init__(self, url: str, config: ServerConfig) -> None:
        at = self._at = Endpoint.of(url, _EXAMPLE)
        path = at.url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.name = f"The server at {at.host}"
        self._config, self.retries = config, config.retries
        self._variable = None if at.key else key_variable(url, config)
        self._key = os.environ.get(self._variable, "").strip() if self._variable else at.key
        if config.api_key_env and not self._key:
            raise InputError(
                "server.api_key_env names an environment variable that is not set. Give the variable's "
                "name, not the key."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            where = self._variable or "the URL"
            raise InputError(
                f"The key in {where} has characters that no HTTP header can carry. Check it for line breaks "
                "and non-ASCII characters."
            )
        authorization = f"Basic {at.login}" if at.login else f"Bearer {self._key}"
        self.chat_only = at.url.path.rstrip("/").endswith("/chat/completions")
        self._root = at.url.copy_with(path=path.removesuffix("/v1") + "/")
        self._most, self._busy, self._waiting = config.concurrency, 0, deque[asyncio.Future[None]]()
        self._fitted = 0  # requests since `_most` last changed
        self._http = httpx.AsyncClient(
            base_url=at.url.copy_with(path=path),
            params=at.query,
            headers={"Authorization": authorization} if self._key else {},
            timeout=httpx.Timeout(config.timeout_seconds, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=config.concurrency),
            **at.transport(),
        )

    async def call(self, path: str, body: dict[str, Any] | None = None, parse: bool = True) -> Any:
        """A `path` that begins with a slash lies beside `/v1`."""
        while True:
            async with self._slot() as most:  # held through the pauses, so a busy server gets no more
                try:
                    reply = await self._tried(path, body, parse, self.retries)
                except ContextFull:
                    # llama.cpp's slots share one context, so fewer requests at once may fit.
                    if most == 1:
                        raise
                    self._most, self._fitted = min(self._most, max(1, min(most, self._busy) // 2)), 0
                    continue
                self._fitted += 1
                # Or one long request would slow a service down for good.
                if self._most < self._config.concurrency and self._fitted >= CALM_ROUNDS * self._most:
                    self._most, self._fitted = self._most + 1, 0
                return reply

    async def offered(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The reply of a route that not every server has; empty if this one has not."""
        try:
            reply = await self._tried(path, body, True, 0)
        except ServiceError as error:
            if error.status not in RETRIED - {500}:
                return {}
            reply = await self.call(path, body)
        return reply if isinstance(reply, dict) else {}

    async def models(self) -> list[dict[str, Any]]:
        """Empty if the server has no list."""
        try:
            return [{**model, "id": str(model["id"])} for model in (await self.call("models"))["data"]]
        except (LookupError, TypeError):
            return []
        except ServiceError as error:
            if error.status not in (404, 405, 501):
                raise
            return []

    async def listed(self, field: str) -> list[str]:
        return [str(model[field]) for model in await self.models() if field in model]

    async def only_model(self) -> str:
        names = await self.listed("id")
        if len(names) != 1:
            listed = f"the models {', '.join(names[:8])}" if names else "no models"
            raise InputError(f"{self.name} lists {listed}. Name one as URL#model, or in server.model.")
        return names[0]

    def quote(self, text: str) -> str:
        return self._at.quote(text, self._key, *map(str, self._config.secrets))

    def redact(self, text: str) -> str:
        """For a whole reply, in which a key of a few letters would match ordinary words."""
        return self._at.redact(text, self._key, *map(str, self._config.secrets), shortest=4)

    async def close(self) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[int]:
        if self._waiting or self._busy >= self._most:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
        else:
            self._busy, turn = self._busy + 1, None
        try:
            if turn:
                await turn
            yield self._most
        finally:
            # A caller may leave just as its turn comes. An asyncio.Condition would then lose that turn.
            self._busy -= not (turn and turn.cancelled())
            while self._waiting and (self._busy < self._most or self._waiting[0].done()):
                if not (following := self._waiting.popleft()).done():
                    self._busy += 1
                    following.set_result(None)

    async def _tried(self, path: str, body: dict[str, Any] | None, parse: bool, retries: int) -> Any:
        url = self._root.join(path[1:]) if path.startswith("/") else path
        for attempt in range(retries + 1):
            response = None
            try:
                response = await self._http.request("GET" if body is None else "POST", url, json=body)
                if response.is_success and not (parse and _broke_off(response.json())):
                    return response.json() if parse else response.text
                error = self._refusal(response)
                if _CONTEXT_FULL.search(response.text):
                    raise ContextFull(str(error), error.status)
                if not response.is_success and response.status_code not in RETRIED:
                    break
            except httpx.RequestError as cause:
                error = Unreachable(
                    f"{self.name} could not be reached: {self.quote(repr(cause))}. Check the URL, and that "
                    "the server is running."
                )
            except ValueError:
                assert response is not None
                error = ServiceError(f"{self.name} did not answer in JSON: {self.quote(response.text)}")
            if attempt < retries:
                await asyncio.sleep(pause_after(attempt, self._config.backoff_seconds, response))
        raise error

    def _refusal(self, response: httpx.Response) -> ServiceError:
        status = response.status_code
        advice = " It broke off before the reply's end." if response.is_success else ""
        if status in (401, 403):
            advice = f" The key is read from {self._variable or 'the URL'}."
            advice = (
                advice
                if self._key
                else (
                    " No key was sent: put it in an environment variable, and name that variable in "
                    "server.api_key_env."
                )
            )
        return ServiceError(f"{self.name} answered {status}: {self.quote(response.text)}{advice}", status)


def _broke_off(reply: Any) -> bool:
    """That is the server's failure, and must not count against the policy."""
    choices = reply.get("choices") if isinstance(reply, dict) else None
    reasons = (
        [one.get("finish_reason") for one in choices if isinstance(one, dict)]
        if isinstance(choices, list)
        else []
    )
    return any(reason in ("abort", "error", "insufficient_system_resource") for reason in reasons)
