"""Who may score, and who may swap the model."""

import base64
import hashlib
import hmac
import os
from dataclasses import dataclass
from typing import Self

from prm.errors import InputError
from prm.scorers.calls import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE


class Key:
    """Keeps only a digest, because Ray stores and may log a deployment's arguments."""

    def __init__(self, key: bytes) -> None:
        self._digest = hashlib.sha256(key).digest()

    def opens(self, authorization: bytes) -> bool:
        """As a bearer token; or as the user or the password of a URL, which clients send as Basic."""
        scheme, _, given = authorization.partition(b" ")
        tried = [given.strip()] if scheme.lower() == b"bearer" else []
        if scheme.lower() == b"basic":
            try:
                tried = base64.b64decode(given).split(b":", 1)
            except ValueError:
                return False
        return any(hmac.compare_digest(self._digest, Key(one)._digest) for one in tried)


@dataclass(frozen=True)
class Keys:
    api: Key | None = None
    admin: Key | None = None

    @classmethod
    def of(cls, api: str | None, admin: str | None) -> Self:
        api, admin = (key.strip() if key else None for key in (api, admin))
        if api and api == admin:
            raise InputError(
                f"{ADMIN_KEY_VARIABLE} must differ from {API_KEY_VARIABLE}, which every client holds."
            )
        return cls(*(Key(os.fsencode(key)) if key else None for key in (api, admin)))

    @classmethod
    def from_environment(cls) -> Self:
        """They are taken out of it, so that no process that we start inherits them."""
        return cls.of(os.environ.pop(API_KEY_VARIABLE, None), os.environ.pop(ADMIN_KEY_VARIABLE, None))
