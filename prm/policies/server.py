"""A policy behind an OpenAI-compatible server, such as vLLM, SGLang or llama.cpp."""

import asyncio
import logging
import math
import re
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from prm.data.records import as_messages, prompt_text
from prm.data.steps import THINK_CLOSE
from prm.errors import InputError, ServiceError
from prm.policies.api import Api
from prm.policies.base import CHARACTERS_A_TOKEN, Completion, Request, SamplingConfig
from prm.settings import derive_seed

if TYPE_CHECKING:
    from prm.policies.tokens import PolicyCodec

log = logging.getLogger(__name__)

T = TypeVar("T")

_REFUSED = (400, 413, 422)
_TOO_LONG = re.compile(
    r"context (?:length|size|window)|maximum model length|is too l(?:ong|arge)|takes at most"
)
_FEWEST_TOKENS = 16
# These say whether it was a stop text or the end token that ended a sample. OpenAI's form does not.
_STOP_FIELDS = {"vllm": "stop_reason", "sglang": "matched_stop"}
# So many groups of long samples, each all alike, are no coincidence.
_ALIKE_GROUPS = 8


class ServerPolicy:
    """Safe to call from many threads; together they stay within `server.concurrency` requests.

    With `chat`, the server applies its own template, and so cannot continue a prefix.
    The URL may end in `#model`.
    """

    def __init__(self, url: str, config: SamplingConfig, chat: bool = False) -> None:
        self.config, self._chat = config, chat
        url, _, model = url.partition("#")
        self._api = Api(url, config.server)
        self._refused_n = math.inf  # the smallest `n` that the server has refused or ignored
        self._alike: int | None = 0  # None once the server has shown that it samples
        self._warned = self._closed = False
        self._rendering, self._starting = threading.Lock(), threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.model = model or config.server.model or self._run(self._api.only_model())
            self._codec = None if chat else _codec(config.server.tokenizer, self.model)
        except BaseException:
            self.close()
            raise

    @property
    def identity(self) -> str:
        """The model and its template; the address may change."""
        return f"{self.model} prompted as {self._prompt(Request('...'))[0]!r}"

    def generate(
        self,
        requests: Sequence[Request],
        done: Callable[[int], None] | None = None,
        keep: Callable[[int, list[Completion]], None] | None = None,
    ) -> list[list[Completion]]:
        """`keep` gets each request's number and completions as they come, before another can fail."""
        prompts = [self._prompt(request) for request in requests]
        prompts = [(fields | self._ending(r), t) for r, (fields, t) in zip(requests, prompts, strict=True)]

        async def answer(number: int) -> list[Completion]:
            group = await self._group(requests[number], *prompts[number])
            if keep:
                keep(number, group)
            if done:
                done(len(group))
            return group

        return self._run(_all(list(map(answer, range(len(requests))))))

    def forget(self) -> None:
        """Nothing is kept here."""

    def close(self) -> None:
        """Abandon the requests under way, so that no caller is left waiting."""

        async def stop() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._api.close()

        with self._starting:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._starting:
            if self._closed:
                work.close()
                raise ServiceError("The policy has been closed.")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return future.result()

    def _prompt(self, request: Request) -> tuple[dict[str, Any], bool]:
        """The request's input, and whether the template opens a think block."""
        if self._chat:
            if request.prefix:
                raise InputError("A chat API cannot continue a prefix.")
            return {"messages": [message.model_dump() for message in as_messages(request.prompt)]}, False
        if self._codec is None:
            return {"prompt": f"{prompt_text(request.prompt)}\n{request.prefix}"}, False
        with self._rendering:
            opened = self._codec.opens_thinking(request.prompt)
            fields: dict[str, Any] = {"prompt": self._codec.server_input(request.prompt, request.prefix)}
        return fields | ({"skip_special_tokens": False} if self._codec.special_think_tags else {}), opened

    @cached_property
    def _tells_stops(self) -> bool:
        return bool(_STOP_FIELDS.keys() & self._run(self._api.listed("owned_by")))

    def _ending(self, request: Request) -> dict[str, Any]:
        limit = self.config.limit(request)
        if request.pause and self._tells_stops and "stop" not in self.config.server.extra:
            return {"max_tokens": limit, "stop": [request.pause]}
        return {"max_tokens": min(limit, self.config.server.pause_tokens) if request.pause else limit}

    async def _group(self, request: Request, fields: dict[str, Any], opened: bool) -> list[Completion]:
        """Sample i has one seed, whether or not it is known yet that the server takes no `n`."""

        async def ask(first: int, n: int) -> list[Completion]:
            body = {
                "model": self.model,
                "temperature": 0 if request.greedy else self.config.temperature,
                "top_p": 1,
                "seed": derive_seed(request.seed, first) % 2**30,
                **({"n": n} if n > 1 else {}),
                **fields,
                **self.config.server.extra,
            }
            reply = await self._fitted({k: v for k, v in body.items() if v is not None}, request)
            if reply is None:
                return [Completion("", "length")] * n
            return self._read(reply, n, opened, request, fields["max_tokens"])

        group: list[Completion] = []
        if 1 < request.n < self._refused_n:
            try:
                group = await ask(0, request.n)
            except ServiceError as error:
                # llama.cpp has refused `n` with a 500. If `n` was not the cause, the next request fails too.
                if error.status not in (*_REFUSED, 501) and not (
                    error.status == 500 and "choice" in str(error)
                ):
                    raise
        together = len(group)
        singles = await _all([ask(number, 1) for number in range(together, request.n)])
        group += [single[0] for single in singles]
        if request.n > 1 >= together and any(completion.text for completion in group):
            self._refused_n = min(self._refused_n, request.n)
        self._watch(request, group)
        return group

    async def _fitted(self, body: dict[str, Any], request: Request) -> Any:
        """The reply; None for input that counts as cut off."""
        while True:
            try:
                return await self._api.call("chat/completions" if self._chat else "completions", body)
            except ServiceError as error:
                if error.status not in _REFUSED:
                    raise
                too_long = _TOO_LONG.search(str(error))
                if too_long and body.get("max_tokens", 0) > _FEWEST_TOKENS:
                    # vLLM refuses a limit that passes the context, where others stop at its end.
                    body = body | {"max_tokens": body["max_tokens"] * 3 // 4}
                    continue
                if "n" in body:
                    raise  # a single sample will tell whether `n` was the cause
                if not (too_long or self.config.server.skip_refused):
                    raise ServiceError(
                        f"{error} The prompt was {prompt_text(request.prompt)[:60]!r}. "
                        "To go past such input, set server.skip_refused=true.",
                        error.status,
                    ) from None
                if not self._warned:
                    self._warned = True
                    log.warning("Input that is refused counts as cut off. %s", error)
                return None

    def _read(self, reply: Any, n: int, opened: bool, request: Request, asked: int) -> list[Completion]:
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice.get("index") or 0)[:n]
            texts = [_said(c["message"]) if self._chat else c["text"] for c in choices]
            sizes = [len(text.encode(errors="replace")) + 1 for text in texts]
            # Servers count a reply's tokens as a whole, if at all.
            total = int(
                (reply.get("usage") or {}).get("completion_tokens") or sum(sizes) // CHARACTERS_A_TOKEN
            )
            shares = [total * size // sum(sizes) for size in sizes]
            shares[0] += total - sum(shares)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ServiceError(
                f"{self._api.name} gave no completion: {self._api.quote(str(reply))}"
            ) from None
        completions = []
        for text, choice, share in zip(texts, choices, shares, strict=True):
            one = Completion(
                text.encode(errors="replace").decode(),
                "stop" if choice.get("finish_reason") in ("stop", "eos", "eos_token") else "length",
                token_ids=choice.get("token_ids"),
                tokens=share,
                thinking=opened and THINK_CLOSE not in request.prefix + text,
                opened=opened or self._codec is None,
            )
            mark = request.pause if request.pause in map(choice.get, _STOP_FIELDS.values()) else None
            if mark or (one.finish_reason == "length" and text and asked < self.config.limit(request)):
                whole = one.text.removesuffix(mark) + mark if mark else one.text
                one = replace(one, text=whole, finish_reason="pause", tokens=max(1, share))
            completions.append(one)
        return completions

    def _watch(self, request: Request, group: list[Completion]) -> None:
        if self._alike is None or self.config.server.allow_repeats or request.greedy or len(group) < 2:
            return
        if request.pause:  # single steps are often all alike
            return
        if len({completion.text for completion in group}) > 1:
            self._alike = None
        elif len(group[0].text) > 40:
            self._alike += 1
            if self._alike >= _ALIKE_GROUPS:
                raise ServiceError(
                    f"{self._api.name} repeats one text for every sample. Turn sampling on there and remove "
                    "any labels made so far, or set server.allow_repeats=true."
                )


def _said(message: dict[str, Any]) -> Any:
    return message["content"] or message.get("refusal") or ""


async def _all(work: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first failure ends the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _codec(tokenizer: str | None, model: str) -> "PolicyCodec | None":
    if tokenizer == "none":
        return None
    name = tokenizer or model.partition("@")[0]  # `transformers serve` adds a revision
    if tokenizer or Path(name).is_dir() or (name.count("/") == 1 and not name.endswith(".gguf")):
        from prm.model.loading import load_tokenizer
        from prm.policies.tokens import PolicyCodec

        try:
            return PolicyCodec(load_tokenizer(name))
        except InputError as error:
            raise InputError(
                f"{error} Set sampling.server.tokenizer to a folder, a Hub name or `none`."
            ) from None
    log.warning(
        "The chat template of %s is unknown, so it gets the bare prompt and a newline. "
        "Set sampling.server.tokenizer to a folder or a Hub name, or to `none` if that is right.",
        model,
    )
    return None
