"""Errors in the form that OpenAI's clients read."""

from typing import Any

from prm.errors import InputError, PRMError, Unavailable, VersionGone

CHAT_ROUTE = "/v1/chat/completions"
MODELS_ROUTE = "/v1/models"
TOO_LONG = "context_length_exceeded"


class ChatError(PRMError):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def status_of(error: Exception) -> int:
    usual: dict[type, int] = {InputError: 400, VersionGone: 409, Unavailable: 503}
    return error.status if isinstance(error, ChatError) else usual.get(type(error), 500)


def refusal(field: str, reason: str) -> ChatError:
    return ChatError(f"`{field[:100]}` {reason}", param=field[:100])


def error_body(route: str, status: int, message: str, cause: Exception | None = None) -> dict[str, Any]:
    """In OpenAI's form on the routes that are OpenAI's, and otherwise in our own."""
    if not route.startswith((CHAT_ROUTE, MODELS_ROUTE)):
        return {"detail": message}
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = getattr(cause, "code", "invalid_api_key" if status == 401 else None)
    return {"error": {"message": message, "type": kind, "param": getattr(cause, "param", None), "code": code}}
