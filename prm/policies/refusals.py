"""What to do when a model server refuses a request: ask in another way, go past it, or name the cause."""

import logging
import re
from typing import Any

from prm.errors import ServiceError
from prm.policies.api import Api, ContextFull
from prm.policies.base import Request, ServerConfig
from prm.text.messages import prompt_text

log = logging.getLogger(__name__)

REFUSED = (400, 413, 422)
_TOO_LONG = re.compile(
    r"context (?:length|size|window)|maximum (?:model|allowed) length|max_model_len"
    r"|is too l(?:ong|arge)|takes at most"
)
_NO_ROUTE = re.compile(
    r"chat model|chat/completions|not support\w* .{0,40}completions|completions.{0,40} not support", re.I
)
_FEWEST_TOKENS = 16
_LOGPROBS = ("logprobs", "top_logprobs")


class NoCompletions(ServiceError):
    """The server has no `/v1/completions` for this model, but may have a chat API."""


class Negotiator:
    """It remembers the fields that this server does not take."""

    def __init__(self, api: Api, config: ServerConfig) -> None:
        self._api, self._config = api, config
        self._names: dict[str, str | None] = {}  # ours, and the server's if it has one
        self._answered = self._warned = self._lowered = self._lacks_logprobs = False

    async def send(self, body: dict[str, Any], request: Request) -> Any:
        """The reply; None for input that counts as cut off."""
        while True:
            names = dict(self._names)
            try:
                reply = await self._call(body, names)
            except ServiceError as error:
                if "prompt" in body and not self._answered and _lacks_route(error, body["model"]):
                    raise NoCompletions(str(error), error.status) from None
                if error.status not in REFUSED and not isinstance(error, ContextFull):
                    raise
                too_long = isinstance(error, ContextFull) or _TOO_LONG.search(str(error))
                if not too_long and (self._learn(body, str(error), request) or names != self._names):
                    continue
                if too_long and body.get("max_tokens", 0) > _FEWEST_TOKENS:
                    # Some refuse a limit that passes the context, where others stop at its end.
                    if not self._lowered:
                        self._lowered = True
                        log.warning(
                            "The server refused max_tokens as too high, so such requests are sent again "
                            "with fewer tokens. %s",
                            error,
                        )
                    body = body | {"max_tokens": body["max_tokens"] * 3 // 4}
                    continue
                if "n" in body:
                    raise  # a single sample will tell whether `n` was the cause
                await self._require_sound_settings(body, error)
                self.skip(error, request, allowed=bool(too_long))
                return None
            self._answered = True
            return reply

    def skip(self, error: ServiceError, request: Request, allowed: bool = False) -> None:
        """Raises, unless such input may count as cut off."""
        if not (allowed or self._config.skip_refused):
            raise ServiceError(
                f"{error} The prompt was {prompt_text(request.prompt)[:60]!r}. To skip input that the "
                "server refuses, set server.skip_refused=true.",
                error.status,
            ) from None
        if not self._warned:
            self._warned = True
            log.warning("Input that the server refuses is skipped, and counts as cut off. %s", error)

    async def _call(self, body: dict[str, Any], names: dict[str, str | None]) -> Any:
        # A field is left out only where its value is the server's default too.
        names = {key: name for key, name in names.items() if name or key == "seed" or body.get(key) == 1}
        renamed = {name: value for key, value in body.items() if (name := names.get(key, key))}
        if "messages" not in body:
            return await self._api.call("completions", renamed)
        plain = {key: value for key, value in renamed.items() if key not in _LOGPROBS}
        if plain == renamed or self._lacks_logprobs:
            return await self._api.call("chat/completions", plain)
        try:
            return await self._api.call("chat/completions", renamed)
        except ServiceError as error:
            # Some refuse them with a 403 or a 500, and some without saying which field they mean.
            named = re.search(r"log.?prob", str(error), re.IGNORECASE)
            if not named and (error.status not in (*REFUSED, 501) or _TOO_LONG.search(str(error))):
                raise
        reply = await self._api.call("chat/completions", plain)
        self._lacks_logprobs = True
        return reply

    def _learn(self, body: dict[str, Any], message: str, request: Request) -> bool:
        """Drops or renames a field that the message names, where that does not change what is sampled."""
        harmless = ["seed", *(name for name in ("top_p", "temperature") if body.get(name) == 1)]
        if request.extra:  # one caller's bad field, echoed with the whole body, must not cost all their seeds
            harmless = []
        found: dict[str, str | None] = {name: None for name in harmless if name in body and name in message}
        if (
            "max_completion_tokens" in message
            and "max_tokens" in body
            and "max_completion_tokens" not in str(body)
        ):
            found["max_tokens"] = "max_completion_tokens"
        new = found.keys() - self._names.keys() - self._config.extra.keys()
        self._names |= {name: found[name] for name in new}
        return bool(new)

    async def _require_sound_settings(self, body: dict[str, Any], refusal: ServiceError) -> None:
        """If a harmless prompt is refused too, going past the input would leave every sample empty."""
        if self._answered:
            return
        hello = (
            {"messages": [{"role": "user", "content": "Hello"}]} if "messages" in body else {"prompt": "1\n"}
        )
        try:
            await self._call(body | hello, self._names)
        except ServiceError as error:
            named = [name for name in body if name not in ("model", *hello) and name in str(error)]
            advice = f" To send no `{named[0]}`, set server.extra.{named[0]}=null." if named else ""
            raise ServiceError(
                f"{refusal} It refuses any prompt with these settings.{advice}", error.status
            ) from None
        self._answered = True


def _lacks_route(error: ServiceError, model: str) -> bool:
    if error.status in REFUSED or (error.status == 404 and model in str(error)):
        return bool(_NO_ROUTE.search(str(error)))
    return error.status in (404, 405, 501)
