"""How long requests wait for one another, and how long the service takes to leave when its parts die."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil
import torch
from timing import header, row

from prm import Client
from prm.model.checkpoint import Checkpoint
from prm.model.config import ModelSpec
from prm.model.reward_model import RewardModel
from prm_recipes.tiny import tiny_policy

SMALL = {"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 9"]}
LONG = {"prompt": "1", "steps": ["1 + " * 31 + "1"] * 500}  # 32,000 tokens


@contextmanager
def service(model: str) -> Iterator[tuple[subprocess.Popen, Client]]:
    command = [
        sys.executable,
        "-m",
        "prm_cli",
        "serve",
        f"--model={model}",
        "--port=0",
        "--json",
        "serve.cache_mb=0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process, Client(json.loads(process.stdout.readline())["url"])
        finally:
            process.terminate()


def seconds(client: Client, item: dict) -> float:
    start = time.monotonic()
    client.score([item]).require()
    return time.monotonic() - start


def waits(client: Client) -> None:
    row("A small request alone, median", f"{median(seconds(client, SMALL) for _ in range(50)):.2f}")
    row("A 32k trace alone", f"{seconds(client, LONG):.1f}")
    with ThreadPoolExecutor(6) as pool:
        long, small = pool.submit(seconds, client, LONG), []
        while not long.done():
            small.append(seconds(client, SMALL))
        row("A small request beside that trace, median and longest", f"{median(small):.2f}, {max(small):.2f}")
        done = threading.Event()

        def loop() -> None:
            while not done.is_set():
                seconds(client, SMALL)

        for _ in range(6):
            pool.submit(loop)
        try:
            row("That trace beside six looping clients", f"{seconds(client, LONG):.1f}")
        finally:
            done.set()


def main() -> None:
    model, tokenizer = tiny_policy(0)
    model.config.max_position_embeddings = 2**15
    prm = RewardModel(model, ModelSpec().head)
    torch.nn.init.normal_(prm.head.weight, std=0.3)
    header("", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        Checkpoint(prm, tokenizer, ModelSpec()).save(Path(folder))
        with service(folder) as (process, client):
            waits(client)
            start, command = time.monotonic(), psutil.Process(process.pid)
            for one in (command, *command.children(recursive=True)):
                one.terminate()
            process.wait()
            row("To exit, after SIGTERM to every process", f"{time.monotonic() - start:.0f}")


if __name__ == "__main__":
    main()
