"""Faults that a healthy service will not produce on demand. tests/serve has the client against a real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from prm import Client, InputError, ServiceError

ITEM = {"prompt": "p", "steps": ["a"]}


@pytest.fixture
def faulty():
    statuses, bodies = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            results = [{"scores": [1], "reward": 1, "first_error": None}] * len(bodies[-1]["items"])
            status = statuses.pop(0)
            self.send_response(200 if status == "foreign" else status)
            self.end_headers()
            reply = {} if status == "foreign" else {"model_version": "v1", "results": results, "usage": {}}
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        with Client(f"http://127.0.0.1:{server.server_port}", retries=1) as client:
            yield client, statuses, bodies
        server.shutdown()


def test_a_passing_fault_is_retried(faulty):
    client, statuses, _ = faulty
    statuses += [503, 200]
    assert client.score([ITEM])[0].reward == 1


@pytest.mark.parametrize("answers", [[500, 500], [422], ["foreign"]])
def test_an_error_never_becomes_a_reward(faulty, answers):
    client, statuses, bodies = faulty
    statuses += answers
    with pytest.raises(ServiceError):
        client.score([ITEM])
    assert len(bodies) == len(answers)


def test_later_chunks_are_pinned_to_the_first_one_s_model(faulty):
    client, statuses, bodies = faulty
    statuses += [200, 200]
    assert len(client.score([ITEM] * 600)) == 600
    assert [body["model_version"] for body in bodies] == [None, "v1"]


def test_a_url_needs_its_scheme():
    with pytest.raises(InputError, match="looks like"):
        Client("127.0.0.1:8000")
