"""What every request passes before it is parsed: the key, the limits and the queue."""

import asyncio
import ipaddress
import re
import time
from collections import Counter
from collections.abc import Mapping

import numpy as np
from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prm.scorers.calls import ADMIN_KEY_VARIABLE
from prm_serve.chat.errors import error_body
from prm_serve.config import AppConfig
from prm_serve.routes.keys import Keys
from prm_serve.routes.metrics import Metrics
from prm_serve.routes.request_log import RequestLog, details, tokens_used

MAX_NESTING = 32
MAX_VALUES = 2**22
MAX_KEYS = 2**18  # each unknown one costs an error report
OPEN_ROUTES = {"/", "/health", "/openapi.json"}
ADMIN_ROUTE = "/v1/admin/model"
RETRY = {"Retry-After": "1"}
_MB = 2**20
# An upload may pause for so long, and may fall so far behind the slowest pace.
UPLOAD_PATIENCE_SECONDS, SLOWEST_BYTES_A_SECOND = 15, 2**14


class Queue:
    """The requests in flight."""

    def __init__(self, config: AppConfig, metrics: Metrics) -> None:
        self.config, self.requests, self.bytes, self.draining = config, 0, 0, False
        metrics.queue.set_function(lambda: self.requests)
        metrics.queue_bytes.set_function(lambda: self.bytes)

    def require_room(self, size: int) -> None:
        if self.draining:
            raise HTTPException(503, "The service is stopping.", RETRY)
        if self.requests >= self.config.max_queue or self.bytes + size > self.config.max_queue_mb * _MB:
            raise HTTPException(
                503,
                "The queue is full. Try again shortly, or raise serve.max_queue and serve.max_queue_mb.",
                RETRY,
            )

    async def drain(self) -> None:
        self.draining, deadline = True, time.monotonic() + self.config.drain_seconds
        while self.requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)


class Guard:
    def __init__(
        self, app: ASGIApp, keys: Keys, queue: Queue, metrics: Metrics, log: RequestLog, routes: set[str]
    ) -> None:
        self.app, self.keys, self.queue, self.metrics, self.routes = app, keys, queue, metrics, routes
        self.config, self.log = queue.config, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        route, start = route_of(scope), time.monotonic()
        begun, status, caller = 0, 499, None  # 499 if the client leaves before the reply's end
        details.set(known := dict[str, object]())
        tokens_used.set(tokens := Counter[str]())

        async def noting(message: Message) -> None:
            nonlocal begun, status
            begun = message.get("status", begun)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                status = begun
            await send(message)

        async def refuse(code: int, message: str, headers: Mapping[str, str] | None = None) -> None:
            await JSONResponse(error_body(route, code, message), code, headers)(scope, receive, noting)

        try:
            caller = self._admit(scope, route)
            if scope["method"] == "POST":
                await self._post(scope, receive, noting, counted=route != ADMIN_ROUTE)
            else:
                await self.app(scope, receive, noting)
        except HTTPException as refusal:
            await refuse(refusal.status_code, refusal.detail, refusal.headers)
        except Exception as error:
            await refuse(500, ascii(error))
        finally:
            label = route if route in self.routes else "other"
            self.metrics.requests.labels(label, status).inc()
            self.metrics.seconds.labels(label).observe(seconds := time.monotonic() - start)
            self.metrics.used(caller or "", label, status, tokens)
            known |= {"key": caller} if caller else {}
            known |= {"tokens" if kind == "scored" else f"{kind}_tokens": n for kind, n in tokens.items()}
            event = "refusal" if 400 <= status < 499 or status == 503 else "request"
            self.log.write(event, route=label, status=status, seconds=round(seconds, 4), **known)

    def _admit(self, scope: Scope, route: str) -> str | None:
        """The name of the caller's key, if it needs one."""
        if route in OPEN_ROUTES:
            return None
        keys = self.keys.admin if route == ADMIN_ROUTE else self.keys.api
        if route == ADMIN_ROUTE and not (keys and self.config.models_dir):
            raise HTTPException(
                403,
                f"Swapping models is off. To turn it on, start the service with {ADMIN_KEY_VARIABLE} and "
                "serve.models_dir set.",
            )
        given = dict(scope["headers"]).get(b"authorization", b"")
        name = next((name for name, key in keys.items() if key.opens(given)), None)
        if keys and not name:
            which = "admin" if route == ADMIN_ROUTE else "API"
            raise HTTPException(
                401,
                f"The {which} key is missing or wrong. Send it in the header `Authorization: Bearer KEY`.",
                {"WWW-Authenticate": "Bearer"},
            )
        # On another's Ray, the address that is listened on is not ours to choose.
        if not (keys or self.config.public or is_loopback((scope.get("server") or [""])[0])):
            raise HTTPException(
                403,
                "To answer other machines, the service must be started with PRM_API_KEY or "
                "serve.public=true.",
            )
        return name

    async def _post(self, scope: Scope, receive: Receive, send: Send, counted: bool) -> None:
        length = dict(scope["headers"]).get(b"content-length", b"")
        self._limit_size(announced := int(length) if re.fullmatch(rb"\d{1,18}", length) else 0)
        if counted:
            self.queue.require_room(announced)
        self.queue.requests += counted
        chunks, size, more, start = [], 0, True, time.monotonic()
        try:
            while more:
                message = await _next_part(
                    receive, late=time.monotonic() - start - size / SLOWEST_BYTES_A_SECOND
                )
                if message["type"] != "http.request":
                    return
                chunks.append(message.get("body", b""))
                size, more = size + len(chunks[-1]), message.get("more_body", False)
                self.queue.bytes += len(chunks[-1])
                self._limit_size(size)
                if self.queue.bytes > self.config.max_queue_mb * _MB:
                    self.queue.require_room(0)
            chunks = [b"".join(chunks)]
            await asyncio.to_thread(limit_shape, chunks[0]) if size > _MB // 16 else limit_shape(chunks[0])

            async def replay() -> Message:
                return {"type": "http.request", "body": chunks.pop()} if chunks else await receive()

            await self.app(scope, replay, send)
        finally:
            self.queue.requests -= counted
            self.queue.bytes -= size

    def _limit_size(self, size: int) -> None:
        if size > self.config.max_body_mb * _MB:
            raise HTTPException(
                413,
                f"The body is over serve.max_body_mb, {self.config.max_body_mb:g} MiB. Send less in each "
                "request.",
            )


def route_of(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")) or "/")


async def _next_part(receive: Receive, late: float) -> Message:
    try:
        # Never at once: the delay may have been this loop's own.
        return await asyncio.wait_for(receive(), max(0.05, UPLOAD_PATIENCE_SECONDS - max(late, 0)))
    except TimeoutError:
        raise HTTPException(
            408, "The body stopped arriving, or arrives too slowly.", {"Connection": "close"}
        ) from None


def limit_shape(body: bytes) -> None:
    """Refuse JSON that would cost far more to parse than its size suggests, without parsing it."""
    if b"\0" in body[:4]:
        raise HTTPException(400, "The body must be JSON in UTF-8.")
    symbols = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _PLAIN), np.uint8)
    quotes = depth = values = keys = 0
    for start in range(0, len(symbols), _MB):
        part = symbols[start : start + _MB]
        seen = quotes + np.cumsum(part == ord('"'))
        outside = part[seen % 2 == 0]
        opens, closes = (
            (outside == ord("[")) | (outside == ord("{")),
            (outside == ord("]")) | (outside == ord("}")),
        )
        depths = depth + np.cumsum(opens.astype(np.int64) - closes)
        quotes, depth = int(seen[-1]), int(depths[-1]) if len(depths) else depth
        values += int(opens.sum() + (outside == ord(",")).sum())
        keys += int((outside == ord(":")).sum())
        if depths.max(initial=0) > MAX_NESTING:
            raise HTTPException(400, f"The body is nested more than {MAX_NESTING} deep.")
        if values > MAX_VALUES or keys > MAX_KEYS:
            raise HTTPException(
                413,
                f"The body has more than {MAX_VALUES} values or {MAX_KEYS} keys. Send less in each request.",
            )


_PLAIN = bytes(set(range(256)) - set(b'"[]{},:'))


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
