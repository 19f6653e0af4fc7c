"""Keys, limits and odd input."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from fastapi import HTTPException
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from prm import InputError
from prm_serve.config import AppConfig
from prm_serve.routes.api import make_api
from prm_serve.routes.guard import MAX_KEYS, MAX_NESTING, MAX_VALUES, Queue, limit_shape
from prm_serve.routes.keys import Keys
from prm_serve.routes.metrics import Metrics
from prm_serve.routes.request_log import RequestLog
from tests.processes import below
from tests.serve.conftest import API_KEY, ITEM


def test_the_keys(service, keyed_url):
    def status(path, body=None, url=service.url, **options):
        method = "POST" if body else "GET"
        return httpx.request(
            method, url + path, json=body, trust_env=False, verify=False, **options
        ).status_code

    def bearer(key):
        return {"headers": {"Authorization": f"Bearer {key}"}}

    score, swap = ("/v1/score", {"items": [ITEM]}), ("/v1/admin/model", {"name": "a"})
    assert [status(path) for path in ("/", "/health", "/openapi.json")] == [200] * 3
    assert [status(path) for path in ("/metrics", "/v1/model", "/v1/models")] == [401] * 3
    assert [status(path, {"x": 1}) for path in ("/v1/score", "/v1/rank", "/get_reward", "/pooling")] == [
        401
    ] * 4
    assert (
        status(*score, **bearer(API_KEY))
        == status(*score, keyed_url)
        == status(*score, auth=("me", API_KEY))
        == 200
    )
    for wrong in (bearer("wrong"), bearer(service.admin_key), {"headers": {"Authorization": b"Basic \xff="}}):
        assert status(*score, **wrong) == 401
    assert [status(*swap), status(*swap, **bearer(API_KEY))] == [401, 401]
    assert status(*swap, **bearer(service.admin_key)) == 200

    commands = " ".join(" ".join(p.cmdline()) for p in below(service.pid))
    logs = Path(re.search(r"/tmp/prm-\w+", commands)[0])
    written = b"".join(path.read_bytes() for path in logs.rglob("*") if path.is_file()) + commands.encode()
    assert (
        len(written) > 10_000
        and API_KEY.encode() not in written
        and service.admin_key.encode() not in written
    )


def test_the_two_keys_must_differ():
    with pytest.raises(InputError, match="must differ"):
        Keys.read({"PRM_API_KEY": "same", "PRM_ADMIN_KEY": "same"}, {})


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({}, "serve.keys.ann names an environment variable that is not set"),
        ({"sk-1": "x", "PRM_API_KEY": "x"}, "must differ"),
    ],
)
def test_a_named_key_that_is_missing_or_shared_is_refused_and_not_shown(environment, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        Keys.read(environment, {"ann": "sk-1"})
    assert "sk-1" not in str(refusal.value)


@pytest.mark.parametrize(("public", "status"), [(False, 403), (True, 422)])
def test_without_a_key_only_loopback_is_served_wherever_ray_listens(public, status):
    """The application is called in process, so no other address is touched."""
    metrics = Metrics()
    api = make_api(None, Keys(), Queue(AppConfig(public=public), metrics), metrics, RequestLog(True))
    assert TestClient(api, base_url="http://192.0.2.1").post("/v1/score", json={}).status_code == status
    assert TestClient(api, base_url="http://127.0.0.1").post("/v1/score", json={}).status_code == 422
    assert TestClient(api, base_url="http://127.0.0.1").post("/v1/admin/model", json={}).status_code == 403


@pytest.mark.parametrize("route", ["/v1/score", "/v1/rank", "/get_reward"])
def test_a_body_without_its_content_type_is_told_so(http, route):
    """As `curl -d` sends it."""
    reply = http.post(route, content="{}", headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert reply.status_code == 422 and "Content-Type: application/json" in reply.text


BODIES = {
    "broken": ("{", 422),
    "not an object": ("[]", 422),
    "no steps": ('{"items": [{"prompt": "1"}]}', 422),
    "surrogate value": ('{"items": [], "aggregate": "\\ud800"}', 422),
    "surrogate key": ('{"items": [], "\\ud800": 1}', 422),
    "NaN": ('{"items": [{"prompt": NaN, "steps": [1]}]}', 422),
    "not UTF-8": (b'{"items": ["\xff"]}', 400),
    "UTF-16": ('{"items": []}'.encode("utf-16"), 400),
    "long number": ('{"items": ' + "9" * 9000 + "}", 400),
    "items": ('{"items": [' + '{"prompt": "1", "steps": ["1"]},' * 4096 + "{}]}", 422),
    "steps": (json.dumps({"items": [{"prompt": "1", "steps": ["1"] * 8193}]}), 422),
    "nesting": ("[" * 100_000, 400),
    "values": ('{"items": [' + "0," * MAX_VALUES + "0]}", 413),
    "keys": (json.dumps(dict.fromkeys(range(MAX_KEYS + 1))), 413),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_bad_body_is_refused(http, name):
    body, status = BODIES[name]
    reply = http.post("/v1/score", content=body)
    assert reply.status_code == status and len(reply.text) < 1000 and reply.json()["detail"]


def test_a_prompt_counts_once_for_each_candidate(http):
    assert http.post("/v1/rank", json={"prompt": "1" * 2**20, "candidates": ["1"] * 257}).status_code == 413


def test_a_body_over_the_limit_is_refused_before_it_is_sent(service):
    url = httpx.URL(service.url)
    head = f"POST /v1/score HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {API_KEY}"
    head += f"\r\nContent-Length: {2**28 + 1}"
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_rl_batch_of_32k_token_responses_fits(http):
    items = [{"prompt": str(i // 8), "response": "So 1 + 1 = 2 here.\n" * 7000} for i in range(512)]
    reply = http.post("/v1/score", json={"items": items})
    codes = {result["error"]["code"] for result in reply.json()["results"]}
    assert codes == {"too_long"}  # for this tiny model


@pytest.mark.parametrize(
    "text", ["\ud800", "\0", "", " ", "1\ud800<extra_0>", "?\n\0<extra_0><extra_0>"], ids=ascii
)
def test_odd_text_gets_a_result_or_a_4xx_on_every_route(http, text):
    messages = [{"role": text, "content": text}]
    for path, body in [
        (
            "/v1/score",
            {"items": [{"prompt": text, "steps": [text]}, {"prompt": messages, "response": text}, ITEM]},
        ),
        ("/v1/score", {"items": [], "model_version": text}),
        ("/v1/rank", {"prompt": "1", "candidates": [text, {"steps": ["1"], "answer": text}]}),
        ("/get_reward", {"query": [f"1{text}", text], "prompts": ["1", text]}),
        ("/pooling", {"input": [text]}),
        ("/pooling", {"messages": messages * 2}),
    ]:
        reply = http.post(path, content=json.dumps(body))
        assert reply.status_code < 500, (path, reply.text)
        assert ITEM not in body.get("items", []) or len(reply.json()["results"][2]["scores"]) == 2


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.booleans(), st.text('"\\[]{},a')), min_size=MAX_NESTING - 2, max_size=MAX_NESTING + 2
    )
)
def test_nesting_is_counted_whatever_the_strings_hold(levels):
    value = 0
    for as_list, text in levels:
        value = [text, value] if as_list else {text: value}
    if len(levels) <= MAX_NESTING:
        assert limit_shape(json.dumps(value).encode()) is None
    else:
        with pytest.raises(HTTPException, match="nested"):
            limit_shape(json.dumps(value).encode())


def test_schemathesis_finds_no_server_error(service, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{service.url}/openapi.json",
        "--seed=1",
    ]
    command += ["--checks=not_a_server_error,response_schema_conformance", "--phases=coverage,fuzzing"]
    command += [f"--max-examples={os.environ.get('PRM_FUZZ_EXAMPLES', 20)}", "--suppress-health-check=all"]
    for key, paths in ((API_KEY, "--exclude-path"), (service.admin_key, "--include-path")):
        words = [f"--header=Authorization: Bearer {key}", f"{paths}=/v1/admin/model"]
        run = subprocess.run([*command, *words], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0 and re.search(r"\d\d+ generated", run.stdout), run.stdout + run.stderr
        print(run.stdout)
