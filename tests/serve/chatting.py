"""`prm serve --config FILE` with a policy, as a team would run it."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import yaml

KEYS = {"ann": "key-of-ann-41c9", "bo": "key-of-bo-77d0"}
ADMIN_KEY = "admin-key-90aa"


@dataclass
class Chatting:
    url: str
    pid: int
    log: Path
    http: httpx.Client

    def client(self, key=KEYS["ann"], **options):
        http = httpx.Client(trust_env=False, verify=False)  # or each would load the certificates
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=http, **options
        )

    def ask(self, prompt, search=None, extra=None, client=None, **fields):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body = ({"search": search} if search else {}) | (extra or {})
        create = (client or self.client()).chat.completions.create
        return create(**{"model": "any", "messages": messages, "extra_body": body} | fields)

    def lines(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]


@contextmanager
def chatting(folder, config):
    config["serve"] |= {"port": 0, "drain_seconds": 0, "keys": {name: f"KEY_{name}" for name in KEYS}}
    (path := folder / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "prm_cli", "serve", "--config", path, "--json"]
    keys = {f"KEY_{name}": key for name, key in KEYS.items()} | {"PRM_ADMIN_KEY": ADMIN_KEY}
    with (
        (log := folder / "log").open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | keys) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, log.read_text()
            url, headers = json.loads(line)["url"], {"Authorization": f"Bearer {KEYS['ann']}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield Chatting(url, process.pid, log, http)
        finally:
            process.terminate()


def eventually(ready, seconds=120):
    deadline = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.05)
