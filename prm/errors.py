"""The errors that the product raises on purpose."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the forward pass raises these, and must import without pydantic
    from pydantic import ValidationError


class PRMError(Exception):
    """Work could not go on; the message says why."""


class InputError(PRMError):
    """A file, setting or argument is wrong, and the user can correct it."""


class ServiceError(PRMError):
    """The scoring service, or a model's server, refused a request or could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def describe(error: "ValidationError") -> str:
    """A validation error as one line that names each bad key."""
    problems = []
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"]))
        cause = "unknown key" if detail["type"] == "extra_forbidden" else detail["msg"]
        cause = cause.removeprefix("Value error, ")
        problems.append(f"{key}: {cause}" if key else cause)
    return "; ".join(problems)
