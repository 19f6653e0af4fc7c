import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from prm import Client, InputError, Scorer, ServiceError
from prm_serve.background import background_service
from prm_serve.config import ServeConfig
from prm_serve.keys import Keys
from prm_serve.server import serving

ITEM = {"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 9"]}


@pytest.fixture(scope="module")
def models(make_prm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["a", "b", "corrupt"]):
        make_prm(folder / name, seed)
    (folder / "corrupt" / "model.safetensors").write_text("junk")
    return folder


@pytest.fixture(scope="module")
def local(models):
    return {name: Scorer.load(models / name) for name in "ab"}


@pytest.fixture(scope="module")
def service(models):
    config = ServeConfig(port=0, replicas=2, batch_tokens=512, batch_wait_ms=50, models_dir=models)
    with background_service(models / "a", config) as running:
        yield running


@pytest.fixture
def client(service):
    with Client(service.url, admin_key=service.admin_key) as client:
        yield client
        client.swap("a")


@pytest.fixture
def http(service):
    with httpx.Client(base_url=service.url, timeout=60, trust_env=False) as http:
        yield http


def versions(http):
    return {http.get("/health").json()["model_version"] for _ in range(30)}


def test_the_reply_has_the_documented_form(http, local):
    items = [ITEM, {"prompt": "1", "response": "2\n3"}, {"prompt": "1", "steps": []}]
    reply = http.post("/v1/score", json={"items": items, "aggregate": "last"}).json()
    expected = local["a"].score([ITEM])[0]
    assert reply["model_version"] == local["a"].version
    assert reply["results"][0] == {
        "scores": pytest.approx(expected.scores, abs=1e-5),
        "reward": pytest.approx(expected.scores[-1], abs=1e-5),
        "first_error": expected.first_error,
    }
    assert reply["results"][1]["spans"] == [[0, 1], [2, 3]]
    assert reply["results"][2] == {"error": {"code": "no_steps", "message": "The trace has no steps."}}
    assert reply["usage"] == {"tokens": 24, "computed_tokens": 24}
    assert http.get("/health").json() == {"status": "ok", "model_version": local["a"].version}


def test_the_client_equals_the_scorer_beyond_a_chunk_and_a_batch(client, local):
    items = [{"prompt": f"{i % 20} + {i // 40}", "steps": [str(i % 7)]} for i in range(700)]
    rewards = [[result.reward for result in scorer.score(items)] for scorer in (client, local["a"])]
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-5)
    assert len(client.score([])) == 0
    assert client.score([{"prompt": "\ud800", "steps": ["1"]}])[0].error.code == "invalid_text"


def test_concurrent_requests_share_a_batch_and_keep_their_own_results(client, local):
    calls = [([{**ITEM, "steps": [str(i), "1"]}], "mean" if i % 2 else "min") for i in range(20)]
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda call: client.score(*call), calls))
    for call, reply in zip(calls, replies, strict=True):
        assert reply[0].reward == pytest.approx(local["a"].score(*call)[0].reward, abs=1e-5)
    # Only a batch across requests can save their common prompt.
    assert any(reply.usage.computed_tokens < reply.usage.tokens for reply in replies)


@pytest.mark.parametrize(
    "body",
    [
        "{",
        "[]",
        '{"items": [{"prompt": "1"}]}',
        '{"items": [], "aggregate": "\\ud800"}',
        '{"items": [], "\\ud800": 1}',
        '{"items": [{"prompt": NaN, "steps": [1]}]}',
        pytest.param('{"items": [' + '{"prompt": "1", "steps": ["1"]},' * 4096 + "{}]}", id="too many"),
    ],
)
def test_a_body_that_breaks_the_schema_gets_422(http, body):
    assert (
        http.post("/v1/score", content=body, headers={"Content-Type": "application/json"}).status_code == 422
    )


def test_a_swap_under_load_reaches_every_replica_and_mixes_nothing(client, http, service, local):
    expected = {scorer.version: scorer.score([ITEM])[0].scores for scorer in local.values()}
    with ThreadPoolExecutor(4) as pool, Client(service.url, retries=0) as strict:
        swap = pool.submit(client.swap, "b")
        replies = list(pool.map(lambda _: strict.score([ITEM]), range(60)))
    assert versions(http) == {swap.result()} == {local["b"].version}
    for reply in replies:
        assert reply[0].scores == pytest.approx(expected[reply.model_version], abs=1e-5)
    pinned = {"items": [ITEM], "model_version": local["a"].version}
    assert http.post("/v1/score", json=pinned).status_code == 409


@pytest.mark.parametrize(("name", "status"), [("corrupt", 400), ("missing", 404), ("../b", 404), ("", 404)])
def test_a_bad_swap_leaves_the_old_model(client, http, local, name, status):
    with pytest.raises(ServiceError) as refusal:
        client.swap(name)
    assert refusal.value.status == status
    assert versions(http) == {local["a"].version}


def test_a_swap_needs_the_admin_key(http):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert http.post("/v1/admin/model", json={"name": "b"}, headers=headers).status_code == 401


def test_restarted_replicas_serve_the_swapped_model(client, http, service, local):
    client.swap("b")
    replicas = [
        p for p in psutil.Process(service.pid).children(True) if "ServeReplica" in " ".join(p.cmdline())
    ]
    assert len(replicas) == 2
    for replica in replicas:
        replica.kill()
    for _ in range(120):
        time.sleep(1)
        if http.get("/health", timeout=180).status_code == 200:
            break
    assert client.score([ITEM]).model_version == local["b"].version


def test_a_taken_port_and_an_open_address_are_refused_before_ray_starts(models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = ServeConfig(port=taken.getsockname()[1])
        with pytest.raises(InputError, match="Cannot listen"), serving(models / "a", config, Keys()):
            pass
    with (
        pytest.raises(InputError, match=r"serve\.public"),
        serving(models / "a", ServeConfig(host="0.0.0.0"), Keys()),
    ):
        pass


def test_a_model_that_cannot_load_is_named_and_leaves_no_process(models, survivors):
    with (
        pytest.raises(InputError, match=r"Cannot load a language model from .*corrupt"),
        background_service(models / "corrupt", ServeConfig(port=0)),
    ):
        pass
    assert survivors() == []
