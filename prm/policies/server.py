"""A policy behind an OpenAI-compatible server, such as vLLM, SGLang or llama.cpp."""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from prm.errors import ServiceError
from prm.policies.api import Api
from prm.policies.base import CHARACTERS_A_TOKEN, TAIL_TOKENS, Completion, Request, SamplingConfig, Token
from prm.policies.dialects import DIALECTS, Dialect
from prm.policies.prompters import ChatPrompter, Prompter, find_prompter
from prm.policies.refusals import REFUSED, Negotiator, NoCompletions
from prm.settings import derive_seed
from prm.text import marks
from prm.text.messages import Message, tools_apart

T = TypeVar("T")

# So many groups of long samples, each all alike, are no coincidence.
_ALIKE_GROUPS = 8


class ServerPolicy:
    """Safe to call from many threads; together they stay within `server.concurrency` requests.

    With `chat`, or where it has only a chat API, the server applies the template and continues no prefix.
    The URL may end in `#model`.
    """

    def __init__(self, url: str, config: SamplingConfig, chat: bool = False) -> None:
        self.config = config
        url, _, model = url.partition("#")
        self._api = Api(url, config.server)
        self._negotiator = Negotiator(self._api, config.server)
        self._refused_n = math.inf  # the smallest `n` that the server has refused, ignored or given one seed
        self._alike: int | None = 0  # None once the server has shown that it samples
        self._n_works = self._closed = False
        self._rendering, self._starting = threading.Lock(), threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.model = model or config.server.model or self._run(self._api.only_model())
            self._prompter: Prompter = ChatPrompter(config)
            if not (chat or self._api.chat_only):
                self._prompter = find_prompter(config, self.model, self._listing, self._offered)
        except BaseException:
            self.close()
            raise

    @property
    def identity(self) -> str:
        """The model and its template; the address may change."""
        return f"{self.model} prompted as {self._prompter.identity}"

    @property
    def continues(self) -> bool:
        """Whether it can go on from a prefix."""
        return not self._prompter.chat

    def listed(self) -> list[str]:
        """The names of all the server's models."""
        return self._run(self._api.listed("id"))

    async def sample(self, request: Request) -> list[Completion]:
        """For a caller on an event loop. If that is cancelled, so are its requests."""
        work = self._group(request, *await asyncio.to_thread(self._prompt, request))
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def generate(
        self,
        requests: Sequence[Request],
        done: Callable[[int], None] | None = None,
        keep: Callable[[int, list[Completion]], None] | None = None,
    ) -> list[list[Completion]]:
        """`keep` gets each request's number and completions as they come, before another can fail."""

        async def answer(number: int, fields: dict[str, Any], opened: bool) -> list[Completion]:
            group = await self._group(requests[number], fields, opened)
            if keep:
                keep(number, group)
            if done:
                done(len(group))
            return group

        def answer_all() -> list[list[Completion]]:
            prompts = [self._prompt(request) for request in requests]
            return self._run(_all([answer(number, *prompt) for number, prompt in enumerate(prompts)]))

        try:
            return answer_all()
        except NoCompletions:
            self._prompter = ChatPrompter(self.config)
            return answer_all()

    def redact(self, text: str) -> str:
        return self._api.redact(text)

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

    def _offered(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        return self._run(self._api.offered(path, body))

    @cached_property
    def _listing(self) -> dict[str, Any]:
        """What the server says of this model, or else of its first."""
        models = self._run(self._api.models())
        return next((one for one in models if one["id"] == self.model), models[0] if models else {})

    @cached_property
    def _dialect(self) -> Dialect:
        return DIALECTS.get(str(self._listing.get("owned_by")), Dialect())

    def _prompt(self, request: Request) -> tuple[dict[str, Any], bool]:
        """The request's fields, and whether the template opens a think block."""
        limit, dialect = self.config.limit(request), self._dialect
        with self._rendering:
            prompter = self._prompter_for(request)
            fields, opened = prompter.fields(request, dialect), prompter.opens_thinking(request.prompt)
        if request.pause and dialect.stop_field and "stop" not in self.config.server.extra:
            fields["stop"] = [request.pause]
        elif request.pause:
            limit = min(limit, self.config.server.pause_tokens)
        if request.stop:
            fields["stop"] = [*fields.get("stop", ()), *request.stop]
        return dialect.plain_sampling | fields | request.extra | {"max_tokens": limit}, opened

    def _prompter_for(self, request: Request) -> Prompter:
        return ChatPrompter(self.config) if request.chat else self._prompter

    async def _group(self, request: Request, fields: dict[str, Any], opened: bool) -> list[Completion]:
        """Sample i has one seed, whether or not it is known yet that the server takes no `n`."""

        async def ask(first: int, n: int) -> list[Completion]:
            body = {
                "model": self.model,
                "temperature": 0 if request.greedy else request.temperature or self.config.temperature,
                "top_p": request.top_p,
                "seed": derive_seed(request.seed, first) % 2**30,
                **({"n": n} if n > 1 else {}),
                **fields,
                **self.config.server.extra,
            }
            reply = await self._negotiator.send({k: v for k, v in body.items() if v is not None}, request)
            if reply is None:
                return [Completion("", "length", skipped=True)] * n
            return self._read(reply, n, opened, request, fields["max_tokens"])

        group: list[Completion] = []
        trusted = self._n_works or self._dialect.takes_n
        # Single steps are often all alike, so they could not show that the choices share a seed.
        if (trusted or (trusted is None and not request.pause)) and 1 < request.n < self._refused_n:
            try:
                group = await ask(0, request.n)
            except NoCompletions:
                raise
            except ServiceError as error:
                # Some refuse `n` with a 500. If `n` was not the cause, the next request fails too.
                if error.status not in (*REFUSED, 501) and not (
                    error.status == 500 and "choice" in str(error)
                ):
                    raise
        self._n_works |= len({one.text for one in group}) > 1
        if copies := len(group) > 1 and not (trusted or self._n_works or request.greedy):
            group = [replace(group[0], tokens=sum(one.tokens for one in group))]
        together = len(group)
        singles = await _all([ask(number, 1) for number in range(together, request.n)])
        group += [single[0] for single in singles]
        if request.n > 1 >= together and len({one.text for one in group} - {""}) > copies:
            self._refused_n = 2 if copies else min(self._refused_n, request.n)
        self._watch(request, group)
        return group

    def _read(self, reply: Any, n: int, opened: bool, request: Request, asked: int) -> list[Completion]:
        prompter = self._prompter_for(request)
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice.get("index") or 0)[:n]
            texts = [_said(choice).text if prompter.chat else choice["text"] for choice in choices]
            read = int((reply.get("usage") or {}).get("prompt_tokens") or 0)
            sizes = [len(text.encode(errors="replace")) + 1 for text in texts]
            # Servers count a reply's tokens as a whole, if at all.
            total = int(
                (reply.get("usage") or {}).get("completion_tokens") or sum(sizes) // CHARACTERS_A_TOKEN
            )
            shares = [total * size // sum(sizes) or int(total >= len(sizes)) for size in sizes]
            shares[sizes.index(max(sizes))] += total - sum(shares)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ServiceError(
                f"{self._api.name} gave no completion: {self._api.quote(str(reply))}"
            ) from None
        completions = list[Completion]()
        for whole, choice, share in zip(texts, choices, shares, strict=True):
            if choice.get("finish_reason") == "content_filter":
                self._negotiator.skip(
                    ServiceError(f"{self._api.name} withheld a reply: content_filter."), request
                )
            text = prompter.own_turn(whole).encode(errors="replace").decode()
            ended = len(text) < len(whole) or choice.get("finish_reason") in (
                "stop",
                "eos",
                "eos_token",
                "end_turn",
                "tool_calls",
            )
            one = Completion(
                text,
                "stop" if ended else "length",
                token_ids=choice.get("token_ids"),
                logprobs=None if prompter.chat else (choice.get("logprobs") or {}).get("token_logprobs"),
                tail=_tail(choice) if request.tail else (),
                tokens=share,
                thinking=opened and not marks.closes_thinking(request.prefix + text),
                opened=opened or not prompter.knows_template,
                message=self._message(request, choice, text),
                prompt_tokens=0 if completions else read,
            )
            paused = (
                request.pause
                and len(text) == len(whole)
                and choice.get(self._dialect.stop_field) == request.pause
            )
            if paused or (not ended and text and asked < self.config.limit(request)):
                mark = request.pause if paused and request.pause else ""
                one = replace(
                    one, text=text.removesuffix(mark) + mark, finish_reason="pause", tokens=max(1, share)
                )
            completions.append(one)
        return completions

    def _message(self, request: Request, choice: dict[str, Any], text: str) -> Message | None:
        if not (request.chat or (self._prompter.chat and tools_apart(request.prompt)[1])):
            return self._prompter.template.read(request.prompt, request.prefix + text)
        return _said(choice)

    def _watch(self, request: Request, group: list[Completion]) -> None:
        if self._alike is None or self.config.server.allow_repeats or request.greedy or len(group) < 2:
            return
        if len({completion.text for completion in group}) > 1:
            self._alike = None
        elif len(group[0].text) > 40 and not (
            request.pause or group[0].message
        ):  # steps and calls are often alike
            self._alike += 1
            if self._alike >= _ALIKE_GROUPS:
                raise ServiceError(
                    f"{self._api.name} repeats one text for every sample, so it seems to decode greedily. "
                    "Turn sampling on in the server, and remove any labels made so far. If repeats are "
                    "expected, set server.allow_repeats=true."
                )


def _said(choice: dict[str, Any]) -> Message:
    return Message.model_validate({"content": None, **(choice["message"] or {}), "role": "assistant"})


def _tail(choice: dict[str, Any]) -> list[Token]:
    """Empty unless the reply has log-probabilities, in OpenAI's form."""
    try:
        return [
            Token(str(one["token"]), [(str(a["token"]), float(a["logprob"])) for a in one["top_logprobs"]])
            for one in choice["logprobs"]["content"][-TAIL_TOKENS:]
        ]
    except (LookupError, TypeError, ValueError):
        return []


async def _all(work: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first failure ends the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
