"""Faults that a healthy service will not produce on demand. tests/serve has the client against a real one."""

import asyncio
import json
import logging
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from prm import AsyncClient, AuthError, Client, InputError, Refused, ServiceError, Unavailable, VersionGone

ITEM = {"prompt": "p", "steps": ["a"]}


@pytest.fixture(params=["sync", "async"])
def faulty(request, monkeypatch):
    """Answers with its `statuses` in turn. The pauses between tries are recorded, and not taken."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.bodies.append(body | {"key": self.headers["Authorization"]})
            status, *retry_after = str(server.statuses.pop(0)).split(" ", 1)
            if status == "hang-up":
                return
            self.send_response(int(status) if status.isdigit() else 200)
            for value in retry_after:
                self.send_header("Retry-After", value)
            self.end_headers()
            results = [{"scores": [1], "reward": 1, "first_error": None}] * (
                len(body["items"]) - (status == "short")
            )
            reply = {"model_version": f"v{len(server.bodies)}", "results": results, "usage": {}}
            if status == "404":
                reply = "Ping http://.../-/routes for available routes."  # as Ray Serve says while it starts
            self.wfile.write(json.dumps({} if status == "foreign" else reply).encode())

        def log_message(self, *_):
            pass

    async def pause(seconds):
        server.pauses.append(seconds)

    async def awaited(url, items):
        async with AsyncClient(url, retries=1) as client:
            return await client.score(items)

    def score(items, user=""):
        url = f"http://{user}127.0.0.1:{server.server_port}"
        if request.param == "async":
            return asyncio.run(awaited(url, items))
        with Client(url, retries=1) as client:
            return client.score(items)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.bodies, server.pauses, server.score = [], [], [], score
        monkeypatch.setattr("prm.scorers.client.time", SimpleNamespace(sleep=server.pauses.append))
        monkeypatch.setattr(
            "prm.scorers.client.asyncio", SimpleNamespace(sleep=pause, Semaphore=asyncio.Semaphore)
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "least", "most"),
    [
        ("hang-up", 0.25, 0.5),
        ("404", 0.25, 0.5),
        ("503 7", 7, 7),
        ("429 9999", 60, 60),
        ("503 soon", 0.25, 0.5),
        ("503 {date}", 20, 30),
    ],
)
def test_a_passing_fault_is_retried_when_the_service_says(faulty, fault, least, most):
    faulty.statuses += [fault.format(date=formatdate(time.time() + 30, usegmt=True)), 200]
    assert faulty.score([ITEM])[0].reward == 1
    assert least <= sum(faulty.pauses) <= most


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        ([500, 500], Unavailable),
        (["hang-up", "hang-up"], Unavailable),
        ([422], Refused),
        ([401], AuthError),
        ([409, 409], VersionGone),
        (["foreign"], ServiceError),
        (["short"], ServiceError),
    ],
)
def test_an_error_never_becomes_a_reward(faulty, answers, kind):
    faulty.statuses += answers
    with pytest.raises(ServiceError) as error:
        faulty.score([ITEM])
    assert type(error.value) is kind and len(faulty.bodies) == len(answers)


def test_chunks_are_pinned_to_one_model_and_a_swap_between_them_starts_again(faulty):
    faulty.statuses += [200, 409, 200, 200]
    scores = faulty.score([ITEM] * 600)
    assert (len(scores), scores.model_version) == (600, "v3")
    assert [body["model_version"] for body in faulty.bodies] == [None, "v1", None, "v3"]


def test_long_items_are_chunked_by_size(faulty):
    faulty.statuses += [200] * 3
    faulty.score([{"prompt": "p", "response": "x" * 1_500_000}] * 5)
    assert [len(body["items"]) for body in faulty.bodies] == [2, 2, 1]


@pytest.mark.parametrize("user", ["s3cret@", "anyone:s3cret@"])
def test_a_key_in_the_url_is_sent_and_never_shown(faulty, caplog, user):
    faulty.statuses += [401]
    with caplog.at_level(logging.DEBUG), pytest.raises(AuthError) as error:
        faulty.score([ITEM], user)
    assert faulty.bodies[0]["key"] == "Bearer s3cret"
    assert "HTTP Request" in caplog.text and "s3cret" not in caplog.text + str(error.value)


def test_a_url_needs_its_scheme():
    with pytest.raises(InputError, match="looks like") as error:
        Client("s3cret@127.0.0.1:8000")
    assert "s3cret" not in str(error.value)


def test_the_clients_and_adapters_import_neither_torch_nor_ray():
    code = "import prm, prm.rl.trl, prm.rl.verl, prm.rl.tokens, sys; prm.AsyncClient; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "numpy", "transformers"} & set(loaded)
