"""The base of every config, and what is derived from its values."""

import hashlib
from typing import Any

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable, and a misspelled key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def derive_seed(seed: int, *purpose: object) -> int:
    """An independent 63-bit seed for each purpose, the same in every process."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """Each stored setting that is now another, in words."""
    if isinstance(old, dict) and isinstance(new, dict) and not key.endswith(".extra"):
        # A key that only one side has comes from another release, not from the user.
        return [line for k in old if k in new for line in differences(old[k], new[k], f"{key}.{k}")]
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new)
        and isinstance(old and old[0], dict)
    ):
        return differences(dict(enumerate(old)), dict(enumerate(new)), key)
    return [] if old == new else [f"{key[1:]} was {old!r} and is now {new!r}"]


def is_url(name: object) -> bool:
    return "://" in str(name)
