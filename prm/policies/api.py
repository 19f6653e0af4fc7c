"""HTTP calls to an OpenAI-compatible server: so many at once, and tried again after a passing failure."""

import asyncio
import os
import random
from typing import Any

import httpx

from prm.calls import LONGEST_PAUSE_SECONDS, retry_after
from prm.errors import InputError, ServiceError
from prm.policies.base import ServerConfig

RETRIED = {408, 409, 429, 500, 502, 503, 504}


class Api:
    def __init__(self, url: str, config: ServerConfig) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"The server's URL is not valid: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError("A server's URL looks like http://127.0.0.1:8000/v1.")
        path = address.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.name = f"The server at {address.netloc.decode()}"
        self._config, self.retries = config, config.retries
        loopback, named = (
            address.host in ("127.0.0.1", "localhost", "::1"),
            "api_key_env" in config.model_fields_set,
        )
        # A key that merely lies in the environment is not sent over a network in clear text.
        self._key = (
            os.environ.get(config.api_key_env, "").strip()
            if named or loopback or address.scheme == "https"
            else ""
        )
        if named and not self._key:
            raise InputError(
                "server.api_key_env names a variable that is not set. It takes a name, not the key."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"The key in {config.api_key_env} has characters that no HTTP header can carry.")
        self._slots = asyncio.Semaphore(config.concurrency)
        self._http = httpx.AsyncClient(
            base_url=address.copy_with(path=path),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(config.timeout_seconds, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=config.concurrency),
            # A proxy named in the environment cannot reach this machine's loopback.
            trust_env=not loopback,
        )

    async def call(self, path: str, body: dict[str, Any] | None = None, parse: bool = True) -> Any:
        async with self._slots:  # held through the pauses, so that a busy server gets no new work
            for attempt in range(self.retries + 1):
                pause = self._config.backoff_seconds * 2**attempt * random.uniform(0.5, 1)
                try:
                    response = await self._http.request("GET" if body is None else "POST", path, json=body)
                    if response.is_success:
                        return response.json() if parse else response.text
                    error = self._refusal(response)
                    if response.status_code not in RETRIED:
                        break
                    pause = max(pause, retry_after(response))
                except httpx.RequestError as cause:
                    error = ServiceError(f"{self.name} could not be reached: {self.quote(repr(cause))}")
                except ValueError:
                    error = ServiceError(f"{self.name} did not answer in JSON: {self.quote(response.text)}")
                if attempt < self.retries:
                    await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        raise error

    async def listed(self, field: str) -> list[str]:
        """That field of each model, if the server has a list."""
        try:
            return [str(model[field]) for model in (await self.call("models"))["data"]]
        except (LookupError, TypeError):
            return []
        except ServiceError as error:
            if error.status not in (404, 405, 501):
                raise
            return []

    async def only_model(self) -> str:
        names = await self.listed("id")
        if len(names) != 1:
            listed = f"the models {', '.join(names[:8])}" if names else "no models"
            raise InputError(f"{self.name} lists {listed}. Name one as URL#model, or in server.model.")
        return names[0]

    def quote(self, text: str) -> str:
        """A server's words for a message. Some repeat the key."""
        return (text.replace(self._key, "***") if self._key else text)[:500]

    async def close(self) -> None:
        await self._http.aclose()

    def _refusal(self, response: httpx.Response) -> ServiceError:
        status = response.status_code
        advice = ""
        if status in (401, 403):
            advice = f" The key is read from {self._config.api_key_env}."
            advice += "" if self._key else " None was sent; for plain HTTP, name it in server.api_key_env."
        return ServiceError(f"{self.name} answered {status}: {self.quote(response.text)}{advice}", status)
