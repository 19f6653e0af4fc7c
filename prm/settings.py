"""The base of every config, and what is derived from its values."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    ValidationError,
)

from prm.errors import InputError, describe, without_keys

# Marks a setting that changes how fast the work goes, and not what it makes. It may differ in a rerun.
MAY_CHANGE = "pace"

# Before a chat model's URL, folder or Hub name, it makes that model a scorer.
CRITIC_PREFIX = "critic:"

# A name that may be a URL. Its key is never written out.
Address = Annotated[str, PlainSerializer(without_keys, when_used="json")]


def _fraction_or_whole(gpus: float) -> float:
    if gpus > 1 and gpus % 1:
        raise ValueError("more than one GPU must be a whole number")
    return gpus


# What Ray gives one process.
GpuShare = Annotated[float, Field(ge=0), AfterValidator(_fraction_or_whole)]


@dataclass(frozen=True)
class ByContent:
    """Marks a setting that names a file or a model. A rerun compares what is there, and not the name."""

    identity: Callable[[str], str]


class Settings(BaseModel):
    """Immutable, and a misspelled key is an error. A field's docstring is its help and its reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"Bad settings: {describe(error)}") from None

    def given(self) -> dict[str, Any]:
        """The settings that were not left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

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


def is_critic(name: object) -> bool:
    return isinstance(name, str) and name.startswith(CRITIC_PREFIX)


def chat_model(critic: str) -> str:
    """The name after `critic:`, where a shell leaves `~` as it is."""
    return os.path.expanduser(critic.removeprefix(CRITIC_PREFIX))


def is_local(name: str | Path) -> bool:
    """Whether a name means a path, even a mistyped one, and so must not be sent to the Hub."""
    if is_critic(name):
        return False
    path = Path(name)
    if isinstance(name, Path) or path.exists() or name.startswith((".", "/", "~")) or len(path.parts) > 2:
        return True
    return len(path.parts) == 2 and path.parent.is_dir()


def overridden(values: dict[str, Any], overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Nested settings, with each dotted key set to its value."""
    for key, value in overrides:
        *parents, last = key.split(".")
        section = values
        for parent in parents:
            inner = section.get(parent)
            inner = (
                {"model": inner} if isinstance(inner, str) and parent in ("teacher", "reviewer") else inner
            )
            if not isinstance(inner, dict | Settings | None):
                raise InputError(f"Cannot set {key}: {parent} holds one value, and has no settings under it.")
            # A copy, since a YAML alias shares it with other sections.
            section[parent] = inner.given() if isinstance(inner, Settings) else dict(inner or {})
            section = section[parent]
        section[last] = value
    return values


def one_of(table: Collection[str]) -> GetPydanticSchema:
    """Marks a setting whose value is a name in this table."""

    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"{name!r} is not one of {', '.join(table)}")
        return name

    return GetPydanticSchema(
        lambda kind, handler: handler(Annotated[kind, AfterValidator(check)]),
        lambda schema, handler: handler(schema) | {"enum": list(table)},
    )


def as_name(model: str | os.PathLike[str]) -> str | Path:
    """Text may be a Hub name, and anything else is a path."""
    return model if isinstance(model, str) else Path(model)
