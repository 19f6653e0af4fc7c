"""The base of every config, and what is derived from its values."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer

from prm.errors import without_keys

# Marks a setting that changes how fast the work goes, and not what it makes. It may differ in a rerun.
MAY_CHANGE = "pace"

# A name that may be a URL. Its key is never written out.
Address = Annotated[str, PlainSerializer(without_keys, when_used="json")]


@dataclass(frozen=True)
class ByContent:
    """Marks a setting that names a file or a model. A rerun compares what is there, and not the name."""

    identity: Callable[[str], str]


class Settings(BaseModel):
    """Immutable, and a misspelled key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def fingerprint(self, *names: str) -> dict[str, Any]:
        """All that decides the result, or these settings of it. A job resumes only if this is the same."""
        fields = type(self).model_fields
        values = self.model_dump(
            mode="json", include={n for n in names or fields if MAY_CHANGE not in fields[n].metadata}
        )
        for name in values:
            value = getattr(self, name)
            if isinstance(value, Settings):
                values[name] = value.fingerprint()
            for mark in fields[name].metadata:
                if isinstance(mark, ByContent) and value is not None:
                    values[name] = mark.identity(value)
        return values


def derive_seed(seed: int, *purpose: object) -> int:
    """An independent 63-bit seed for each purpose, the same in every process."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def is_url(name: object) -> bool:
    return "://" in str(name)
