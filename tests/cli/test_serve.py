"""The ways to run the service, and to stop it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from prm import Client, InputError
from prm_serve.background import background_service
from prm_serve.config import ServeConfig
from prm_serve.server import free_port
from tests.serve.conftest import ITEM, deployed, metric
from tests.site.fork_server import FIRST, real

BODY = {"items": [ITEM]}


def connect(url, **options):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, **options)


def eventually(ready, seconds=180):
    deadline = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_small_queue_clients_that_leave_and_a_stop(start, make_prm, survivors):
    """A long wait for company keeps requests in flight."""
    limits = ["serve.max_queue=4", "serve.batch_wait_ms=5000", "serve.max_body_mb=0.01"]
    process = start("serve", "--model", make_prm(), "--port", 0, "--json", *limits)
    url = json.loads(process.stdout.readline())["url"]
    with connect(url) as http, ThreadPoolExecutor(50) as pool:

        def post(_=None, **options):
            try:
                return http.post("/v1/score", json=BODY, **options)
            except httpx.TimeoutException:
                return None

        def queued():
            return metric(http, "prm_queue_requests")

        held = [pool.submit(post) for _ in range(4)]
        eventually(lambda: queued() == 4)
        excess = list(pool.map(post, range(46)))
        assert {(reply.status_code, reply.headers["Retry-After"]) for reply in excess} == {(503, "1")}
        assert not any(reply.done() for reply in held) and http.get("/health").status_code == 200
        assert [reply.result().status_code for reply in held] == [200] * 4

        stay, leave = [pool.submit(post) for _ in range(2)], [pool.submit(post, timeout=1) for _ in range(2)]
        assert [reply.result() for reply in leave] == [None] * 2
        eventually(lambda: queued() == 2, seconds=3)
        assert [reply.result().json()["results"] for reply in stay] == [
            held[0].result().json()["results"]
        ] * 2

        of_no_stated_length = iter([b" " * 4096] * 4)
        assert http.post("/v1/score", content=of_no_stated_length).status_code == 413

        last = [pool.submit(post) for _ in range(2)]
        eventually(lambda: queued() == 2)
        process.terminate()
        eventually(lambda: http.get("/health").status_code == 503)
        assert post().status_code == 503
        assert [reply.result().status_code for reply in last] == [200] * 2
    _, err = process.communicate(timeout=60)
    assert (process.returncode, survivors(wait=5)) == (0, [])
    lines = list(map(json.loads, err.splitlines()))
    scoring = Counter((line["event"], line["status"]) for line in lines if line["route"] == "/v1/score")
    assert scoring == {("request", 200): 8, ("request", 499): 2, ("refusal", 503): 47, ("refusal", 413): 1}
    assert ITEM["prompt"] not in err and {line.get("items") for line in lines} == {None, 1}


def test_mistakes_are_refused_before_ray_starts(prm, make_prm, monkeypatch):
    words = ("serve", "--model", make_prm())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            (("--port", taken.getsockname()[1]), "Address already in use"),
            (("--policy", "./nothing"), "There is no folder at"),
            (("--policy", "org/name", "search.n=129"), "over serve.max_candidates"),
            (("--policy", "org/name", "serve.methods=[beam]"), "not in serve.methods"),
            (("search.n=4",), "no effect without --policy"),
            (("serve.keys.ann=NOT_SET",), "serve.keys.ann names an environment variable"),
            (("--host", "0.0.0.0"), "PRM_API_KEY"),
            (("--device", "cuda:1"), "CUDA_VISIBLE_DEVICES is '3'"),
            (("--replicas", 2, "serve.autoscale.max_replicas=1"), "less than replicas"),
        ]:
            status, _, err = prm(*words, *flags)
            assert status == 2 and cause in err


def test_a_model_that_cannot_load_is_named_and_leaves_no_process(make_prm, survivors):
    model = make_prm()
    (model / "model.safetensors").write_text("junk")
    with (
        pytest.raises(InputError, match="Cannot load a language model"),
        background_service(model, ServeConfig(port=0)),
    ):
        pass
    assert survivors() == []


def test_scoring_by_url_a_replica_s_restarts_and_ctrl_c(
    start, prm, make_prm, policy, problems_file, survivors, tmp_path
):
    """One after another, since a service is slow to start."""
    first, link = make_prm(tmp_path / "first", 0), tmp_path / "latest"
    link.symlink_to(first)
    service = start("serve", "--model", link, "--port", 0, "--json", "serve.outage_seconds=1")
    url = json.loads(service.stdout.readline())["url"]

    (tmp_path / "items.jsonl").write_text('{"prompt": "1", "response": "2\\n3"}')
    _, (result,), _ = prm("score", "--model", url, "--data", tmp_path / "items.jsonl")
    assert len(result["scores"]) == 2
    words = "search", "--problems", problems_file, "--policy", policy, "sampling.max_new_tokens=48", "--model"
    (remote,), (local,) = (prm(*words, source)[1] for source in (url, first))
    assert remote["curve"] == local["curve"] and remote["model_version"] == local["model_version"]

    # A replica comes back with the same weights, or else requests get 503.
    with connect(url) as http:
        version = http.get("/health").json()["model_version"]
        link.unlink()
        link.symlink_to(make_prm(tmp_path / "second", 1))
        first.rename(tmp_path / "gone")
        deployed(service, "Replica")[0].kill()
        reply = http.post("/v1/score", json=BODY)
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        (tmp_path / "gone").rename(first)
        eventually(lambda: http.post("/v1/score", json=BODY).json().get("model_version") == version)

    os.killpg(real(service.pid), signal.SIGINT)
    _, err = service.communicate(timeout=60)
    assert (service.returncode, survivors()) == (0, []) and "Traceback" not in err


# Runs in each new Python. The scorer that finds the file hangs or fails from then on.
FAULT = """
import os, sys, threading, time
def spoil(file=os.environ["FAULT_FILE"]):
    while not hasattr(sys.modules.get("prm.scorers.local"), "Scorer"):
        time.sleep(0.1)
    scorer, faults = sys.modules["prm.scorers.local"].Scorer, []
    def score(*arguments, sound=scorer._score):
        if os.path.exists(file):
            faults.append(open(file).read())
            os.unlink(file)
        return time.sleep(float(faults[0])) if faults else sound(*arguments)
    scorer._score = score
threading.Thread(target=spoil, daemon=True).start()
"""


def test_a_replica_that_hangs_or_keeps_failing_is_replaced(make_prm, tmp_path, monkeypatch):
    monkeypatch.setenv(FIRST, FAULT)
    monkeypatch.setenv("FAULT_FILE", str(fault := tmp_path / "fault"))
    config = ServeConfig(port=0, stall_seconds=2, drain_seconds=1)
    with background_service(make_prm(), config) as service, connect(service.url) as http:
        results = http.post("/v1/score", json=BODY).json()["results"]
        for seconds, status in (("1000", 200), ("an error", 500)):
            before = deployed(service, "Replica")
            fault.write_text(seconds)
            assert http.post("/v1/score", json=BODY).status_code == status and not fault.exists()
            eventually(lambda: http.post("/v1/score", json=BODY).json().get("results") == results)
            assert deployed(service, "Replica") != before


# Two GPUs that only Ray believes in.
HEAD = """
import json, os, sys
from prm.cluster import local_ray
with local_ray("3,5", num_gpus=2, include_dashboard=True, dashboard_port=int(sys.argv[1])):
    import ray
    print(json.dumps([ray.get_runtime_context().gcs_address, dict(os.environ)]), flush=True)
    sys.stdin.read()
    print(len(ray.nodes()))
"""


def test_the_user_s_own_ray_with_serve_deploy_and_beside_it(
    start, make_prm, survivors, monkeypatch, tmp_path
):
    model, dashboard, pipe = make_prm(), free_port(), subprocess.PIPE
    environment = os.environ | {"PRM_API_KEY": "of-the-cluster"}
    head = subprocess.Popen(
        [sys.executable, "-c", HEAD, str(dashboard)], stdin=pipe, stdout=pipe, text=True, env=environment
    )
    try:
        address, isolated = json.loads(head.stdout.readline())
        file = yaml.safe_load((Path(__file__).parents[2] / "configs" / "ray" / "serve.yaml").read_text())
        file["http_options"]["port"] = free_port()
        scale = {"max_replicas": 2, "target_requests": 1, "up_seconds": 0}
        file["applications"][0]["args"] |= {
            "model": str(model),
            "device": "cpu",
            "gpus": 0.75,
            "autoscale": scale,
            "batch_wait_ms": 500,  # requests stay in flight without taking the cores from the new replica
        }
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(file))
        deploy = [Path(sys.executable).with_name("serve"), "deploy", tmp_path / "serve.yaml"]
        subprocess.run([*deploy, "--address", f"http://127.0.0.1:{dashboard}"], env=isolated, check=True)
        url = f"http://127.0.0.1:{file['http_options']['port']}"

        with connect(url, auth=("", "of-the-cluster")) as http, ThreadPoolExecutor(8) as pool:

            def replicas():
                try:
                    return http.get("/v1/model").json()["replicas"]
                except (httpx.TransportError, ValueError, KeyError):
                    return []

            def grown():
                assert {
                    reply.status_code
                    for reply in pool.map(lambda _: http.post("/v1/score", json=BODY), range(32))
                } == {200}
                return len(replicas()) == 2

            eventually(replicas)
            assert http.post("/v1/score", json=BODY, auth=None).status_code == 401
            eventually(grown)
            assert sorted(replica["gpus"] for replica in replicas()) == [["3"], ["5"]]

            for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
                monkeypatch.setenv(name, isolated[name])
            words = ("serve", "--model", model, "--cluster", address, "--device", "cpu", "--json")
            refused, second = start(*words), start(*words, "serve.name=second")
            assert "already has an application 'prm'" in refused.communicate(timeout=120)[1]
            assert json.loads(second.stdout.readline())["url"] == f"{url}/second"
            with Client(f"{url}/second") as client:
                assert (
                    client.score([ITEM])[0].scores
                    == http.post("/v1/score", json=BODY).json()["results"][0]["scores"]
                )
            second.terminate()
            assert second.wait(timeout=120) == 0
            assert (http.get("/second/health").status_code, http.get("/health").status_code) == (404, 200)
    finally:
        assert head.communicate(timeout=120)[0].splitlines()[-1] == "1"
