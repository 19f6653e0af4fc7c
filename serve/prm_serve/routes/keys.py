"""Who may use the service, under which name, and who may swap the model."""

import base64
import hashlib
import hmac
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from prm.errors import InputError
from prm.scorers.calls import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE

# What the logs and the metrics call the two keys that have variables of their own.
DEFAULT, ADMIN = "default", "admin"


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
    api: dict[str, Key] = field(default_factory=dict)  # by name
    admin: dict[str, Key] = field(default_factory=dict)

    @classmethod
    def read(cls, environment: Mapping[str, str], named: Mapping[str, str]) -> Self:
        """`named` gives each name's variable. No message repeats one, since a key may stand in its place."""
        sources = {DEFAULT: API_KEY_VARIABLE, ADMIN: ADMIN_KEY_VARIABLE}
        keys, holders = {}, dict[str, str]()
        for name, variable in (sources | dict(named)).items():
            key, where = environment.get(variable, "").strip(), sources.get(name, f"serve.keys.{name}")
            if name in named and not key:
                raise InputError(
                    f"{where} names an environment variable that is not set. Give the variable's name, not "
                    "the key."
                )
            if key in holders:
                raise InputError(f"The key of {where} must differ from that of {holders[key]}.")
            if key:
                keys[name], holders[key] = Key(os.fsencode(key)), where
        admin = {ADMIN: keys.pop(ADMIN)} if ADMIN in keys else {}
        return cls(keys, admin)

    @classmethod
    def from_environment(cls, named: Mapping[str, str]) -> Self:
        """They are taken out of it, so that no process that we start inherits them."""
        variables = {API_KEY_VARIABLE, ADMIN_KEY_VARIABLE, *named.values()} & os.environ.keys()
        return cls.read({variable: os.environ.pop(variable) for variable in variables}, named)
