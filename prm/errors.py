"""The errors that the product raises on purpose."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the forward pass raises these, and must import without pydantic
    from pydantic import ValidationError

_USER = re.compile(r"(?<=://)[^\s#]{1,4096}(?<!/)@")
_QUERY = re.compile(r"(://[^\s?#]{1,4096})\?[^\s#'\"]*")


def without_keys(text: str) -> str:
    """With the user, password and query of every URL left out, since any of them may be a key."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


class PRMError(Exception):
    """Work could not go on; the message says why."""

    def __init__(self, message: str) -> None:
        super().__init__(without_keys(message))


class InputError(PRMError):
    """A file, setting or argument is wrong, and the user can correct it."""


class OneSided(InputError):
    """The labels are all of one class, so nothing can be learned from them."""


class Diverged(PRMError):
    """Training has broken the model."""


class ServiceError(PRMError):
    """The scoring service, or a model's server, refused a request or could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(ServiceError):
    """No answer, or only busy or failed ones, in all the tries. Later may do."""


class Refused(ServiceError):
    """The service will not take this request, however often it is sent."""


class AuthError(Refused):
    """The key is missing or wrong."""


class VersionGone(Refused):
    """The request was pinned to a model that is no longer in service."""


def describe(error: "ValidationError") -> str:
    """A validation error as one line that names each bad key."""
    problems = []
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"]))
        cause = "unknown key" if detail["type"] == "extra_forbidden" else detail["msg"]
        cause = cause.removeprefix("Value error, ")
        problems.append(f"{key}: {cause}" if key else cause)
    return "; ".join(problems)


class NotWritten(PRMError):
    """The work is done, but a file of it could not be written. Its summary is still printed."""

    def __init__(self, message: str, summary: dict[str, Any]) -> None:
        super().__init__(message)
        self.summary = summary


@contextmanager
def keeping(summary: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (PRMError, OSError) as error:
        raise NotWritten(str(error), summary) from None
