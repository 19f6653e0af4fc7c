"""Scoring, ranking and swapping, on two real replicas."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from prm import AsyncClient, Client, Refused, VersionGone
from tests.serve.conftest import API_KEY, ITEM, deployed, metric
from tests.serve.test_docs import ROOT, blocks


def versions(http):
    return [replica["model_versions"] for replica in http.get("/v1/model").json()["replicas"]]


def test_the_reply_has_the_documented_form(http, local):
    items = [ITEM, {"prompt": "1", "response": "2\n3"}, {"prompt": "1", "steps": []}]
    reply = http.post("/v1/score", json={"items": items, "aggregate": "last"}).json()
    expected = local["a"].score([ITEM])[0]
    assert reply["model_version"] == local["a"].model_version
    assert local["a"].info().model_dump().items() <= http.get("/v1/model").json().items()
    assert reply["results"][0] == {
        "scores": pytest.approx(expected.scores, abs=1e-5),
        "reward": pytest.approx(expected.scores[-1], abs=1e-5),
        "first_error": expected.first_error,
    }
    assert reply["results"][1]["spans"] == [[0, 1], [2, 3]]
    message = "The trace has no steps, and no message of the assistant."
    assert reply["results"][2] == {"error": {"code": "no_steps", "message": message}}
    assert reply["usage"]["tokens"] == 24 >= reply["usage"]["computed_tokens"]
    assert http.get("/health").json() == {"status": "ok", "model_version": local["a"].model_version}


def test_the_client_equals_the_scorer_beyond_a_chunk_and_a_batch(client, local):
    items = [{"prompt": f"{i % 20} + {i // 40}", "steps": [str(i % 7)]} for i in range(700)]
    rewards = [[result.reward for result in scorer.score(items)] for scorer in (client, local["a"])]
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-5)
    assert len(client.score([])) == 0
    assert client.score([{"prompt": "\ud800", "steps": ["1"]}])[0].error.code == "invalid_text"


@pytest.mark.parametrize("aggregate", ["min", "product", "last", "mean"])
def test_each_aggregate(client, aggregate):
    (result,) = client.score([ITEM], aggregate)
    a, b = result.scores
    assert result.reward == pytest.approx(
        {"min": min(a, b), "product": a * b, "last": b, "mean": (a + b) / 2}[aggregate]
    )


def test_concurrent_requests_share_a_batch_and_keep_their_own_results(service, http, local):
    calls = [([{**ITEM, "steps": [str(i), "1"]}], "mean" if i % 2 else "min") for i in range(20)]

    async def together():
        async with AsyncClient(service.url, api_key=API_KEY) as client:
            assert (await client.info()).max_tokens == 256
            return await asyncio.gather(*(client.score(*call) for call in calls))

    batches = metric(http, "prm_batch_traces_count")
    for call, reply in zip(calls, asyncio.run(together()), strict=True):
        assert reply[0].reward == pytest.approx(local["a"].score(*call)[0].reward, abs=1e-5)
    assert 1 <= metric(http, "prm_batch_traces_count") - batches < 20


def test_a_prompt_always_meets_its_cache_and_the_metrics_cover_both_replicas(client, http):
    names = [f"prm_{name}_total" for name in ("tokens", "computed_tokens", "cache_hit_tokens")]
    before = [[metric(http, name, replica=replica) for replica in "01"] for name in names]
    items = [{"prompt": f"{i} - 1 - 1", "steps": ["1"]} for i in range(20)]
    assert client.score(items).usage.computed_tokens == 20 * 8
    for item in items:
        assert client.score([item | {"steps": ["1", "2"]}]).usage.computed_tokens == 10
    gains = [
        [metric(http, name, replica=replica) - old for replica, old in zip("01", row, strict=True)]
        for name, row in zip(names, before, strict=True)
    ]
    assert [sum(row) for row in gains] == [20 * 18, 20 * 10, 20 * 8] and all(map(all, gains))

    errors, answered = (
        metric(http, "prm_item_errors_total"),
        metric(http, "prm_request_seconds_count", route="/v1/score"),
    )
    client.score([{"prompt": "1", "steps": []}])
    assert metric(http, "prm_item_errors_total") == errors + 1
    assert metric(http, "prm_request_seconds_count", route="/v1/score") == answered + 1
    assert (metric(http, "prm_replicas"), metric(http, "prm_queue_requests")) == (2, 0)


def test_rank(client, local):
    texts = ["1\n#### 3", "2\n#### 4", "5\n#### 3.0", "", "no answer"]
    ranking = client.rank("1 + 2", [*texts, {"steps": ["6"], "answer": "4"}], "last")
    items = [{"prompt": "1 + 2", "response": text, "finished": True} for text in [*texts, "6"]]
    rewards = {i: r.reward for i, r in enumerate(local["a"].score(items, "last")) if i != 3}
    assert (
        ranking.order == sorted(rewards, key=rewards.get, reverse=True) and ranking.best == ranking.order[0]
    )
    assert ranking.results[3].error.code == "no_steps"
    weights = {frozenset(pair): sum(rewards[i] for i in pair) for pair in ((0, 2), (1, 5))}
    assert {frozenset(vote.candidates): vote.weight for vote in ranking.votes} == pytest.approx(
        weights, abs=1e-5
    )
    assert ranking.votes[0].weight >= ranking.votes[1].weight
    assert client.rank("1", []).best is None


def test_an_agent_s_runs_are_scored_and_ranked_as_the_docs_show(http, local, client):
    (body,) = (json.loads(one) for one in blocks(ROOT / "docs" / "api.md", "json") if '"messages"' in one)
    (run,) = body["items"]
    (result,) = http.post("/v1/score", json=body).json()["results"]
    assert len(result["scores"]) == 2
    assert result["scores"] == pytest.approx(local["a"].score([run])[0].scores, abs=1e-5)

    runs = [
        run,
        {"messages": [{"role": "user", "content": "1 + 2"}, {"role": "assistant", "content": "#### 3"}]},
    ]
    ranking = http.post("/v1/rank", json={"candidates": runs}).json()
    assert client.rank(None, runs).order == local["a"].rank(None, runs).order == ranking["order"]
    rewards = [one.reward for one in local["a"].score([one | {"finished": True} for one in runs])]
    assert [one["reward"] for one in ranking["results"]] == pytest.approx(rewards, abs=1e-5)
    assert ranking["best"] == rewards.index(max(rewards))
    assert {"answer": "3", "weight": pytest.approx(rewards[1], abs=1e-5), "candidates": [1]} in ranking[
        "votes"
    ]
    for wrong in ({"candidates": [run, "1"]}, {"candidates": runs, "prompt": "1"}):
        assert http.post("/v1/rank", json=wrong).status_code == 422


def test_a_swap_under_load_reaches_every_replica_and_mixes_nothing(client, http, service, local):
    items = [{**ITEM, "prompt": str(i)} for i in range(12)]  # they go to both replicas
    expected = {
        scorer.model_version: [result.reward for result in scorer.score(items)] for scorer in local.values()
    }
    with Client(service.url, api_key=API_KEY, retries=0) as strict, ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(strict.score, items) for _ in range(4)]
        swap = pool.submit(client.swap, "b")
        replies += [pool.submit(strict.score, items) for _ in range(40)]
    assert versions(http) == [[swap.result()]] * 2 == [[local["b"].model_version]] * 2
    assert {reply.result().model_version for reply in replies} == set(expected)
    for reply in (reply.result() for reply in replies):
        assert [result.reward for result in reply] == pytest.approx(expected[reply.model_version], abs=1e-5)
    with pytest.raises(VersionGone):
        client.score([ITEM], model_version=local["a"].model_version)
    with pytest.raises(VersionGone):
        client.rank("1", ["2"], model_version=local["a"].model_version)


@pytest.mark.parametrize(("name", "status"), [("corrupt", 400), ("missing", 404), ("../b", 404), ("", 404)])
def test_a_bad_swap_leaves_the_old_model(client, http, local, name, status):
    with pytest.raises(Refused) as refusal:
        client.swap(name)
    assert refusal.value.status == status and "Traceback" not in str(refusal.value)
    assert versions(http) == [[local["a"].model_version]] * 2


def test_a_silent_replica_does_not_hide_the_other(http, service):
    frozen = deployed(service, "Replica")[0]
    frozen.suspend()
    try:
        assert len(versions(http)) == 1 and http.get("/health").status_code == 200
    finally:
        frozen.resume()


def test_everything_is_killed_and_comes_back_with_the_swapped_model(client, http, service, local):
    client.swap("b")
    found = deployed(service)
    assert len(found) == 3  # the gateway too
    for process in found:
        process.kill()
    assert client.score([ITEM]).model_version == local["b"].model_version
    deadline = time.monotonic() + 180
    while len(versions(http)) < 2 and time.monotonic() < deadline:
        time.sleep(0.5)
    assert versions(http) == [[local["b"].model_version]] * 2
