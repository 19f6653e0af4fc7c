"""Driving one search on the gateway's event loop. Its samples and scores are batched with other requests'."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prm.errors import PRMError, ServiceError
from prm.policies.api import Unreachable
from prm.policies.base import Completion, Request
from prm.policies.refusals import REFUSED
from prm.scoring import Failed, Item, Scores
from prm.searching.branches import Branch, best_first
from prm.searching.searcher import choose
from prm.searching.tree import Search, ToSample, ToScore
from prm.tasks.verifier import Verifier
from prm_serve.chat.errors import TOO_LONG, ChatError
from prm_serve.chat.request import Order


@dataclass(frozen=True)
class Models:
    sample: Callable[[Sequence[Request]], Awaitable[list[list[Completion]]]]
    score: Callable[[Sequence[Item]], Awaitable[Scores]]


class Searched:
    """The search for one choice of a reply. `usage` is the whole request's."""

    def __init__(self, order: Order, seed: int, models: Models, usage: Counter[str]) -> None:
        asked = replace(order.asked, seed=seed)
        self.search = Search(order.problem, order.search, order.sampling, asked, not asked.chat)
        self._order, self._models, self._usage = order, models, usage

    async def answer(self, progress: Callable[[], Awaitable[None]]) -> Branch:
        """`progress` is called between rounds, once there is a candidate."""
        reply: Any = None
        run = self.search.run()
        while need := await asyncio.to_thread(_advance, run, reply):  # cutting steps takes time
            self._require_sound()
            if isinstance(need, ToScore):
                reply = await self._score(need.items)
                continue
            if any(branch.score for branch in self.search.found.branches):
                await progress()
            reply = await self._sample(need.requests)
        self._require_sound()
        best = await asyncio.to_thread(choose, self.search.found, self._order.search.method, Verifier())
        return best or await self._unfinished()

    async def _sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        groups = await self._models.sample(requests)
        completions = [one for group in groups for one in group]
        self._usage["prompt"] += sum(one.prompt_tokens for one in completions)
        self._usage["completion"] += sum(one.tokens for one in completions)
        for one in completions:
            if isinstance(one.failure, Unreachable):
                raise _failure_of(one.failure)
        if all(one.skipped for one in completions) and not any(request.prefix for request in requests):
            raise ChatError("The messages do not fit the policy's context.", 400, "messages", TOO_LONG)
        return [list(map(_with_one_call, group)) for group in groups] if self._order.one_call else groups

    async def _score(self, items: Sequence[Item]) -> Scores:
        scores = await self._models.score(items)
        if any(isinstance(one, Failed) and one.error.code == "not_finite" for one in scores):
            raise ChatError("The PRM's output is not a number. Its weights are broken.", 500)
        return scores

    def _require_sound(self) -> None:
        """A long search may lose a sample now and then. With half of a round lost, it would be no search."""
        size = max(2, self._order.search.n)
        if len(lost := _lost(self.search.found.branches[-size:])) >= max(2, size / 2):
            raise _loss(lost[-1])

    async def _unfinished(self) -> Branch:
        """No candidate has both an end and a score. If that is the policy's doing, its best earns nothing."""
        settled, found = self.search.settled, self.search.found
        # The text of a child may be the shorter, if a stop text began in its parent.
        ended = [one for one in found.ended if self.search.parent_of(one).text.startswith(settled.text)]
        if cut := [one for one in ended if one.state == "length" and not one.failure]:
            results = await self._score([self.search.item(one) for one in cut])
            read = [
                _worthless(self.search.with_result(one, result))
                for one, result in zip(cut, results, strict=True)
            ]
            return (best_first(read) or read)[0]
        if lost := _lost(found.branches):
            raise _loss(lost[-1])
        errors = [one.error for one in ended if one.error and one.error.code != "no_steps"]
        if errors:
            code = TOO_LONG if errors[0].code == "too_long" else errors[0].code
            raise ChatError(f"The PRM could score no candidate. {errors[0].message}", 400, "messages", code)
        return ended[0]  # it is empty


def _advance(run: Generator[ToSample | ToScore, Any, None], reply: Any) -> ToSample | ToScore | None:
    try:
        return run.send(reply)
    except StopIteration:  # which no future can carry
        return None


def _with_one_call(completion: Completion) -> Completion:
    """Before it is scored, so that the score is of the message that the caller gets."""
    if not ((message := completion.message) and message.tool_calls):
        return completion
    return replace(completion, message=message.model_copy(update={"tool_calls": message.tool_calls[:1]}))


def _lost(branches: Sequence[Branch]) -> list[Branch]:
    """Through a failure of ours: of the policy's server, or of a critic."""
    return [branch for branch in branches if branch.failure or branch.unread]


def _worthless(branch: Branch) -> Branch:
    return replace(branch, score=branch.score and branch.score.without_answer())


def _loss(branch: Branch) -> ChatError:
    if branch.failure:
        return _failure_of(branch.failure)
    return ChatError(f"The critic gave no verdict. {branch.error and branch.error.message}", 502)


def _failure_of(error: PRMError) -> ChatError:
    """What the server refuses is the caller's to mend. Its advice on settings is for the operator alone."""
    status = error.status if isinstance(error, ServiceError) else None
    message = str(error).partition(" The prompt was ")[0]
    return ChatError(
        f"The policy failed. {message}", 400 if status in REFUSED else 429 if status == 429 else 502
    )
