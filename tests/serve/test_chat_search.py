"""One choice's search and its stream, with a policy and a PRM that the test plays."""

import asyncio
import random
from collections import Counter
from itertools import count

import pytest

from prm.errors import ServiceError
from prm.policies.base import Completion
from prm.scoring import ModelInfo
from prm.searching.methods import METHODS
from prm.text.messages import Message
from prm_serve.chat.errors import ChatError
from prm_serve.chat.reply import Speech, tool_calls
from prm_serve.chat.request import ChatRequest, PolicyInfo, order_of
from prm_serve.chat.searching import Models, Searched
from prm_serve.config import AppConfig
from tests.prm.test_search import Rule

PRM = ModelInfo.model_construct(split="lines", max_tokens=256)
FAILED = Completion("", "length", failure=ServiceError("Broken.", 500))


def answered(write, rate, **fields):
    """The chosen branch, and the text that a stream would have sent."""
    body = ChatRequest(messages=[{"role": "user", "content": "?"}], **fields)
    order = order_of(body, AppConfig(), PolicyInfo("policy", False, True, []), PRM)
    speech, sent = Speech(order.asked.stop), []

    async def sample(requests):
        return [[write(one) for _ in range(one.n)] for one in requests]

    async def score(items):
        return Rule(lambda _, step: rate(step), "no_steps").score(items, "min")

    async def progress():
        sent.extend(speech.deltas(search.lineage(search.settled)))

    searched = Searched(order, 0, Models(sample, score), Counter())
    search = searched.search
    chosen = asyncio.run(searched.answer(progress))
    sent.extend(speech.deltas(search.lineage(chosen), ended=True))
    return chosen, "".join(delta.get("content", "") for delta in sent)


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if method.stepwise])
def test_a_stream_adds_up_to_the_answer_whatever_the_policy_writes(method):
    def write(_):
        text, state = rng.choice([".5", ".95", ".99"]), rng.choice(["pause"] * 5 + ["stop", "length"])
        return Completion(text + "\n" * (state == "pause" or rng.random() < 0.5), state, tokens=1)

    for seed in range(150):
        rng, stop = random.Random(seed), [None, "\n\n", ".95\n.99"][seed % 3]
        search = {"method": method, "n": 1 + seed % 4}
        chosen, sent = answered(write, float, search=search, stop=stop, max_tokens=6)
        assert sent == chosen.text, seed


def test_a_stop_text_over_two_steps_may_leave_nothing():
    chosen, sent = answered(lambda _: Completion(".95\n", "pause", tokens=1), float, stop=".95\n.95")
    assert (chosen.text, chosen.state, sent) == ("", "stop", "")


@pytest.mark.parametrize("method", ["adaptive", "beam"])
def test_a_long_search_outlasts_rare_failures_but_not_a_server_that_has_broken_down(method):
    def search(fails):
        def write(request):
            ends = request.prefix.count("\n") == 60
            return (
                FAILED if fails(next(calls)) else Completion(".95\n", "stop" if ends else "pause", tokens=1)
            )

        calls = count(1)
        return answered(write, float, search={"method": method})[0]

    assert search(lambda call: call % 10 == 0).text == ".95\n" * 61
    with pytest.raises(ChatError, match="Broken"):
        search(lambda call: call > 40)


def test_calls_that_the_caller_does_not_get_earn_no_score():
    def write(_):
        calls = [{"function": {"name": name}} for name in next(names)]
        return Completion("", "stop", tokens=1, message=Message(role="assistant", tool_calls=calls))

    def rate(message):
        return {"bad": 0.1, "fair": 0.5, "good": 0.9}[message.calls[-1]["name"]]

    names = iter([["bad", "good"], ["fair"]])
    chosen, _ = answered(write, rate, tools=[{"name": "f"}], parallel_tool_calls=False, search={"n": 2})
    assert (tool_calls(chosen), chosen.reward) == ([{"function": {"name": "fair"}}], 0.5)
