"""Calling a URL that the user gives. Its key is taken out, and goes to that host alone."""

import base64
import random
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from prm.errors import InputError

LONGEST_PAUSE_SECONDS = 60.0
_SECRET = re.compile(r"key$|secret|passw|authorization|^token$|(?:api|hf|access|auth|bearer).?token", re.I)


def without_secrets(fields: Any, found: Callable[[Any], object] = id) -> Any:
    """A request's fields, less those at any depth that are named like a key. `found` gets their values."""
    if isinstance(fields, list):
        return [without_secrets(value, found) for value in fields]
    if not isinstance(fields, dict):
        return fields
    for name in filter(_SECRET.search, fields):
        found(fields[name])
    return {name: without_secrets(value, found) for name, value in fields.items() if not _SECRET.search(name)}


@dataclass(frozen=True)
class Endpoint:
    url: httpx.URL  # without user, password or query, and so safe to show
    user: str = field(repr=False)
    password: str = field(repr=False)
    query: httpx.QueryParams = field(repr=False)

    @classmethod
    def of(cls, url: str, example: str) -> "Endpoint":
        """`example` is the message for a wrong one. The URL may hold a key, so it is not repeated."""
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(example)
        if "@" in address.path.replace("/@", ""):  # the key's first part would be taken for the host
            raise InputError(f"{example} If the URL holds a key with a / in it, write that / as %2F.")
        bare = address.copy_with(userinfo=b"", query=None, fragment=None)
        return cls(bare, address.username, address.password, address.params)

    @property
    def host(self) -> str:
        return self.url.netloc.decode()

    def transport(self) -> dict[str, Any]:
        """The settings with which an httpx client reaches it."""
        # Loading the certificates takes longer than most calls. A new context trusts nobody.
        verify = self.url.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # A proxy named in the environment cannot reach this machine's loopback.
        return {"verify": verify, "trust_env": not self.is_loopback}

    @property
    def is_loopback(self) -> bool:
        return self.url.host in ("127.0.0.1", "localhost", "::1")

    @property
    def key(self) -> str:
        return self.password or self.user

    @property
    def login(self) -> str:
        """For Basic authentication, if there are both a user and a password."""
        both = self.user and self.password
        return base64.b64encode(f"{self.user}:{self.password}".encode()).decode() if both else ""

    def quote(self, text: str, *keys: str | None) -> str:
        """A server's words for a message. Some repeat the key."""
        return self.redact(text, *keys)[:500]

    def redact(self, text: str, *keys: str | None, shortest: int = 1) -> str:
        long_values = (value for value in self.query.values() if len(value) > 3)
        for key in filter(None, [self.login, self.key, *long_values, *keys]):
            text = text.replace(key, "***") if len(key) >= shortest else text
        return text


def _retry_after(response: httpx.Response) -> float:
    """It is a number of seconds, or a date."""
    text = response.headers.get("Retry-After", "0")
    try:
        seconds = float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return 0
    return min(seconds, LONGEST_PAUSE_SECONDS)


def pause_after(attempt: int, first: float, response: httpx.Response | None = None) -> float:
    """Seconds until the next try. They are scattered, so that many workers do not all come back at once."""
    pause = min(first * 2 ** min(attempt, 16), LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1)
    return pause if response is None else max(pause, _retry_after(response))
