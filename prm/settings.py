"""The base of every config, and the seeds derived from one."""

import hashlib

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable, and a misspelled key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def derive_seed(seed: int, *purpose: object) -> int:
    """An independent 63-bit seed for each purpose, the same in every process."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
