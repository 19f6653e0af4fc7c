"""Who waits for whom, and what one caller can learn of another. Nothing here is timed."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from fastapi import HTTPException
from safetensors.torch import load_file, save_file

from prm import Item, Refused, Scorer, VersionGone
from prm.model.checkpoint import Checkpoint
from prm.model.config import ModelSpec
from prm.model.reward_model import RewardModel
from prm.scorers.base import ScorerConfig
from prm.scorers.local import Tokenised
from prm_serve.config import AppConfig
from prm_serve.replicas.batching import Work
from prm_serve.replicas.lanes import Lane, lane_of
from prm_serve.routes import guard
from tests.conftest import long_rope
from tests.serve.conftest import ITEM


def test_a_large_piece_is_never_overtaken(monkeypatch):
    batches = []

    def record(batch):
        batches.append([work.size for work in batch])
        return [[]] * len(batch), None

    async def run():
        lane = Lane(AppConfig(micro_batch_tokens=10), id)
        await asyncio.gather(*(lane.score(Work(None, [], "min", size)) for size in (1, 2, 80, 3, 4)))

    monkeypatch.setattr("prm_serve.replicas.lanes.score_together", record)
    asyncio.run(run())
    assert batches == [[1, 2], [80], [3, 4]]


@pytest.mark.parametrize("limit", [100, 8])
def test_a_small_request_is_scored_while_a_long_trace_is_under_way(small_model, byte_tokenizer, limit):
    """Past the rotary limit, the long one switches its model to another attention."""
    assert lane_of([Item(**ITEM)]) == 0 < lane_of([Item(prompt="1", response="2" * 32_000)])
    spec = ModelSpec()
    model = RewardModel(small_model("phi3", **long_rope(limit)), spec.head)
    torch.nn.init.normal_(model.head.weight, std=0.3)
    scorer = Scorer(Checkpoint(model, byte_tokenizer, spec), "v", ScorerConfig())
    twin, begun, answered = scorer.twin(), threading.Event(), threading.Event()
    small, long = (
        [Tokenised([(1, 2), (3,) * size, (4,)], size + 3, model.backbone.takes_tree(size + 3))]
        for size in (1, 40)
    )
    expected = [scorer.score_encoded(entries, "min")[0][0].scores for entries in (small, long)]
    scorer.forget()

    def pause(*_):
        begun.set()
        assert answered.wait(60)

    twin.model.backbone.model.model.embed_tokens.register_forward_hook(pause)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(twin.score_encoded, long, "min")
        assert begun.wait(60)
        quick = scorer.score_encoded(small, "min")
        answered.set()
    assert [found[0][0].scores for found in (quick, slow.result())] == [
        pytest.approx(e, abs=1e-5) for e in expected
    ]
    assert twin.cache is scorer.cache
    assert all(a is b for a, b in zip(twin.model.parameters(), scorer.model.parameters(), strict=True))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_an_int8_model_has_twins_too(models):
    scorer = Scorer.load(models / "a", precision="int8", device="cpu", cache_mb=0)
    assert scorer.twin().score([ITEM]) == scorer.score([ITEM])


def test_a_stalled_upload_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(guard, "UPLOAD_PATIENCE_SECONDS", 0.1)
    queue = SimpleNamespace(config=AppConfig(), requests=0, bytes=0, require_room=id)

    async def drip():
        await asyncio.sleep(0.06)
        return {"type": "http.request", "body": b" ", "more_body": True}

    for receive in (drip, asyncio.Event().wait):
        post = guard.Guard(None, None, queue, None, None, set())._post({"headers": []}, receive, None, True)
        with pytest.raises(HTTPException, match="408"):
            asyncio.run(post)
        assert (queue.requests, queue.bytes) == (0, 0)


def test_usage_tells_nothing_of_earlier_requests(client):
    items = [{"prompt": "5 - 4 - 3 - 2", "steps": ["1", step]} for step in "23"]
    first, again = client.score(items).usage, client.score(items).usage
    assert first == again and first.computed_tokens == first.tokens // 2 + 2


def test_pooling_answers_only_for_the_model_in_service(http, models):
    def status(model):
        return http.post("/pooling", json={"model": model, "input": "1 + 1?\n2 <extra_0>"}).status_code

    assert [status(name) for name in ("a", str(models / "a"), None, "b", "Qwen/a")] == [200] * 3 + [404] * 2


def test_a_scorer_s_rank_can_be_pinned_as_a_client_s_can(local):
    assert local["a"].rank("1", ["2"], model_version=local["a"].model_version).best == 0
    with pytest.raises(VersionGone):
        local["a"].rank("1", ["2"], model_version="another")


@pytest.mark.parametrize("fault", ["infinite bias", "huge bias", "half zeros"])
def test_a_swap_tries_the_new_model_first(client, local, make_prm, models, fault):
    folder = make_prm(models / fault.replace(" ", "-"))
    weights = load_file(
        path := folder / ("model.safetensors" if fault == "half zeros" else "head.safetensors")
    )
    for name, weight in weights.items():
        if fault == "half zeros":
            weight[len(weight) // 2 :] = 0
        elif name == "bias":
            weight.fill_(torch.inf if fault == "infinite bias" else 1e30)
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(Refused, match=r"400.*(damaged|broken)"):
        client.swap(folder.name)
    assert client.info().model_version == local["a"].model_version
