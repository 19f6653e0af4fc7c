import json
import random
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def model_server():
    with arithmetic_server() as server:
        yield server


@contextmanager
def arithmetic_server():
    """An OpenAI-compatible server whose faults a test chooses. It does arithmetic, and sometimes slips."""

    def continued(text, rng):
        prompt, *steps = text.splitlines()
        first, *rest = prompt.split()
        value, lines = int(steps[-1].split()[-1] if steps else first), []
        for sign, operand in list(zip(rest[::2], rest[1::2], strict=True))[len(steps) :]:
            result = value + int(sign + operand) + (rng.random() < 0.15) * 100
            lines.append(f"{value} {sign} {operand} = {result}")
            value = result
        return "\n".join([*lines, f"#### {value}"])

    def completion(body):
        if "prompt" not in body:
            return 404, {"error": "Not found"}
        seeds = range(body["seed"], body["seed"] + min(body.get("n", 1), server.most))
        texts = [continued(body["prompt"], random.Random(seed)) for seed in seeds]
        choices = [{"index": i, "text": text, "finish_reason": "stop"} for i, text in enumerate(texts)]
        return 200, {
            "choices": choices,
            "usage": {"completion_tokens": sum(len(t.split()) for t in texts)},
        }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": name, "owned_by": server.owner} for name in server.models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                server.requests.append(body | {"key": self.headers["Authorization"], "path": self.path})
                server.busy += 1
                server.peak = max(server.peak, server.busy)
            time.sleep(server.delay)
            answer = server.fault(body) or completion(body)
            with lock:
                server.busy -= 1
            if answer != "hang up":
                self.reply(*answer)

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            pass  # a client that was killed

    lock, server = threading.Lock(), Server(("127.0.0.1", 0), Handler)
    server.url, server.models = f"http://127.0.0.1:{server.server_port}", ["adder"]
    server.completion, server.owner = completion, "nobody"
    server.requests, server.fault = [], lambda body: None
    server.busy = server.peak = server.delay = 0
    server.most = 1000  # choices in a reply
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
