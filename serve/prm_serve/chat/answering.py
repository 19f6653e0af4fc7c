"""Answering a chat request: a search for each choice, sent whole or as a stream."""

import asyncio
import json
import secrets
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from prm.scoring import Failed, Item
from prm.settings import derive_seed
from prm_serve.chat.errors import CHAT_ROUTE, TOO_LONG, ChatError, error_body, status_of
from prm_serve.chat.reply import Speech, finish_reason, search_result, tool_calls, usage_of
from prm_serve.chat.request import ChatRequest, Order, order_of
from prm_serve.chat.searching import Models, Searched
from prm_serve.replicas.fleet import Fleet, Held
from prm_serve.replicas.policy_calls import PolicyCalls
from prm_serve.routes.request_log import details, tokens_used

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the steps back
]


class Answer(Response):
    """It searches while it is being sent. Serve cancels that if the client leaves, and so the search."""

    def __init__(self, body: ChatRequest, fleet: Fleet, policy: PolicyCalls) -> None:
        super().__init__()
        self._body, self._fleet, self._policy, self._begun = body, fleet, policy, False
        self._usage = tokens_used.get(Counter())
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": policy.info.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            choices = await self._choices()
        except Exception as error:
            if not self._begun:
                raise
            details.get({})["stream_error"] = status = status_of(error)
            return await self._write(_event(error_body(CHAT_ROUTE, status, str(error), error)), more=False)
        usage = usage_of(self._usage)
        if not self._body.stream:
            reply = self._head | {"object": "chat.completion", "choices": choices, "usage": usage}
            return await Response(json.dumps(reply), media_type="application/json")(scope, receive, send)
        if self._body.stream_options and self._body.stream_options.include_usage:
            await self._chunk(choices=[], usage=usage)
        await self._write("data: [DONE]\n\n", more=False)

    async def _choices(self) -> list[dict[str, Any]]:
        body, policy = self._body, self._policy
        seed = secrets.randbits(63) if body.seed is None else body.seed
        with self._fleet.holding() as held:
            order = await asyncio.to_thread(order_of, body, policy.config, policy.info, held.info)
            details.get({}).update(method=order.search.method, n=order.search.n, choices=body.n or 1)
            models = Models(policy.sample, partial(self._fleet.score_with, held, order.search.aggregate))
            with policy.admitting(body.n or 1):
                await _require_readable(order, models, held)
                try:
                    async with asyncio.TaskGroup() as group:
                        searches = (
                            Searched(order, derive_seed(seed, i), models, self._usage)
                            for i in range(body.n or 1)
                        )
                        tasks = [
                            group.create_task(self._choice(*one, order, held)) for one in enumerate(searches)
                        ]
                except ExceptionGroup as failures:
                    raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _choice(self, index: int, searched: Searched, order: Order, held: Held) -> dict[str, Any]:
        search, speech, body = searched.search, Speech(order.asked.stop), self._body

        async def say(deltas: Iterable[dict[str, Any]], **last: Any) -> None:
            for delta in deltas:
                await self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": None} | last])

        async def progress() -> None:
            if body.stream:
                await say(speech.deltas(search.lineage(search.settled)))
                await self._write(": searching\n\n")  # a comment, so that no proxy takes the line for dead

        chosen = await searched.answer(progress)
        ran = {"method": order.search.method, "n": order.search.n, "model_version": held.info.model_version}
        found = search_result(search, chosen, bool(body.search and body.search.candidates))
        ending = {"logprobs": None, "finish_reason": finish_reason(chosen), "search": ran | found}
        calls = tool_calls(chosen)
        if not body.stream:
            return {"index": index, "message": speech.message(chosen, calls)} | ending
        await say(speech.deltas(search.lineage(chosen), ended=True, calls=calls))
        await say([{}], **ending)
        return {}

    async def _chunk(self, **fields: Any) -> None:
        await self._write(_event(self._head | {"object": "chat.completion.chunk"} | fields))

    async def _write(self, text: str, more: bool = True) -> None:
        """A stream begins only once the search has a candidate, so that earlier failures get their status."""
        if not self._begun:
            self._begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _require_readable(order: Order, models: Models, held: Held) -> None:
    """Before anything is sampled for a prompt that may be too long to score."""
    item = Item(prompt=order.problem.prompt, steps=["1"])
    if item.characters > held.info.max_tokens:
        (result,) = await models.score([item])
        if isinstance(result, Failed) and result.error.code == "too_long":
            raise ChatError(
                f"The PRM cannot read the messages. {result.error.message}", 400, "messages", TOO_LONG
            )
