"""The HTTP client of the scoring service. It needs neither torch nor Ray."""

import json
import time
from typing import Self, TypeVar

import httpx
from pydantic import BaseModel

from prm.errors import InputError, ServiceError
from prm.scoring import Aggregate, Items, Scores, Served, as_items

R = TypeVar("R", bound=BaseModel)

CHUNK_ITEMS = 512
RETRIED = {429, 500, 502, 503, 504}


class Client:
    def __init__(
        self, url: str, *, admin_key: str | None = None, timeout: float = 600.0, retries: int = 4
    ) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"The service's URL is not valid: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"A service's URL looks like http://127.0.0.1:8000, not {url!r}.")
        self._admin_key = admin_key
        self._retries = retries
        # A proxy named in the environment cannot reach this machine's loopback.
        local = address.host in ("127.0.0.1", "localhost", "::1")
        self._http = httpx.Client(base_url=address, timeout=timeout, trust_env=not local)

    def score(self, items: Items, aggregate: Aggregate = "min") -> Scores:
        """Score the items. A large call is sent in chunks, pinned to the first chunk's model."""
        rows = [item.model_dump(exclude_none=True) for item in as_items(items, aggregate)]

        def send(start: int, version: str | None) -> Scores:
            chunk = rows[start : start + CHUNK_ITEMS]
            body = {"items": chunk, "aggregate": aggregate, "model_version": version}
            return self._post("/v1/score", body, Scores)

        scores = send(0, None)
        for start in range(CHUNK_ITEMS, len(rows), CHUNK_ITEMS):
            more = send(start, scores.model_version)
            scores.results += more.results
            scores.usage += more.usage
        return scores

    def swap(self, name: str) -> str:
        """Have every replica serve the checkpoint `name` of the models folder. Returns its version."""
        if not self._admin_key:
            raise InputError("Swapping needs the service's admin key: Client(url, admin_key=...).")
        headers = {"Authorization": f"Bearer {self._admin_key}"}
        return self._post("/v1/admin/model", {"name": name}, Served, headers).model_version

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, path: str, body: object, reply: type[R], headers: dict[str, str] | None = None) -> R:
        # Escaped JSON carries even a lone surrogate, which then fails as one item and not as the call.
        content = json.dumps(body)
        headers = {"Content-Type": "application/json", **(headers or {})}
        service = f"The service at {self._http.base_url.netloc.decode()}"
        for attempt in range(self._retries + 1):
            if attempt:
                time.sleep(0.25 * 2 ** (attempt - 1))
            try:
                response = self._http.post(path, content=content, headers=headers)
            except httpx.TransportError as cause:
                error = ServiceError(f"{service} could not be reached: {cause}")
                continue
            status = response.status_code
            if status == 200:
                try:
                    return reply.model_validate_json(response.content)
                except ValueError:
                    raise ServiceError(
                        f"{service} is not a scoring service: its answer has another form.", status
                    ) from None
            error = ServiceError(f"{service} answered {status}: {response.text[:500]}", status)
            if status not in RETRIED:
                break
        raise error
