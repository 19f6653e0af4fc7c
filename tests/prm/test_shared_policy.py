"""A local policy under many callers."""

import asyncio

import pytest
import torch

from prm import PRMError
from prm.policies import decoding
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.shared import SharedPolicy

CONFIG = SamplingConfig(max_new_tokens=200, batch_size=6)


@pytest.fixture
def endless(tiny_folder):
    policy = SharedPolicy.load(tiny_folder, CONFIG)
    policy._end = []
    return policy


def on_each_token(monkeypatch, call):
    advance = decoding.PagedDecoder.advance
    monkeypatch.setattr(
        decoding.PagedDecoder,
        "advance",
        lambda self, kept, tokens: call(len(kept)) or advance(self, kept, tokens),
    )


@pytest.mark.parametrize("paged", [True, False])
def test_each_caller_gets_what_it_would_alone(policy, paged):
    requests = [
        Request("1 + 2", n=4, seed=1, max_tokens=9),
        Request("3 + 4 - 5", n=5, seed=2, max_tokens=9, temperature=3),
        Request("3 + 4 - 5", n=2, seed=3, max_tokens=9, temperature=3, top_p=0.5),
        Request("1 + " * 999),
    ]
    shared, alone = SharedPolicy.load(policy, CONFIG), LocalPolicy.load(policy, CONFIG)
    shared._backbone.uses_tree = paged

    async def together():
        return await asyncio.gather(*map(shared.sample, requests))

    texts = [[one.text for one in group] for group in asyncio.run(together())]
    assert texts == [[one.text for one in alone.generate([request])[0]] for request in requests]
    hot = LocalPolicy.load(policy, CONFIG.but(temperature=3))
    assert texts[1] == [
        one.text for one in hot.generate([Request("3 + 4 - 5", n=5, seed=2, max_tokens=9)])[0]
    ]


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    logits = torch.tensor([[0.1, 0.6, 0.3]] * 3).log()
    kept = decoding.nucleus(logits, [0.5, 0.8, 0.95]).isfinite()
    assert kept.tolist() == [[False, True, False], [False, True, True], [True, True, True]]


def test_a_late_caller_joins_the_running_batch_and_one_that_leaves_frees_its_rows(endless, monkeypatch):
    sizes = []

    async def callers():
        loop, long = asyncio.get_running_loop(), asyncio.create_task(endless.sample(Request("1", n=2)))
        short = loop.create_future()

        async def interfere():
            if len(sizes) == 3:
                short.set_result(asyncio.create_task(endless.sample(Request("2", n=3, max_tokens=30))))
            if len(sizes) == 10:
                long.cancel()
            await asyncio.sleep(0.01)

        on_each_token(
            monkeypatch,
            lambda n: sizes.append(n) or asyncio.run_coroutine_threadsafe(interfere(), loop).result(),
        )
        return await (await short)

    assert [one.tokens for one in asyncio.run(callers())] == [30] * 3
    assert sizes[:12] == [2] * 3 + [5] * 7 + [3] * 2 and len(sizes) == 33


def test_a_failed_batch_fails_its_callers_and_the_next_one_is_served(endless, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(PRMError, match="ZeroDivisionError"):
        on_each_token(patch, lambda _: 1 / 0)
        asyncio.run(endless.sample(Request("1")))
    assert asyncio.run(endless.sample(Request("1", max_tokens=3)))[0].tokens == 3


def test_a_reply_that_cannot_be_read_fails_only_its_own_caller(endless, monkeypatch):
    monkeypatch.setattr(endless.codec.template, "read", lambda prompt, _: 1 / 0 if prompt == "2" else None)

    async def together():
        asked = Request("1", max_tokens=9), Request("2", max_tokens=2)
        return await asyncio.gather(*map(endless.sample, asked), return_exceptions=True)

    (sound,), failure = asyncio.run(together())
    assert sound.tokens == 9 and isinstance(failure, ZeroDivisionError)
