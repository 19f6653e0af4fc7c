"""The service under 32 clients, against the scorer in process and against a plain server."""

import argparse
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import workloads
from timing import header, row

from prm import Client, Item, Scorer
from prm_serve.background import background_service
from prm_serve.config import ServeConfig

CLIENTS = 32
# Each trace's scores, and the seconds that each request took.
Round = tuple[list[list[float]], list[float]]


def in_process(scorer: Scorer) -> Callable[[list[Item]], Round]:
    return lambda items: ([result.scores for result in scorer.score(items).require()], [])


def over_http(client: Client) -> Callable[[list[Item]], Round]:
    def one(item: Item) -> tuple[list[float], float]:
        start = time.perf_counter()
        return client.score([item]).require()[0].scores, time.perf_counter() - start

    def run(items: list[Item]) -> Round:
        with ThreadPoolExecutor(CLIENTS) as clients:
            scores, waits = zip(*clients.map(one, items), strict=True)
        return list(scores), list(waits)

    return run


def plain_server(model: Path, stack: ExitStack) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([sys.executable, Path(__file__).with_name("plain_server.py"), model, str(port)])
    stack.callback(server.wait)
    stack.callback(server.terminate)
    return f"http://127.0.0.1:{port}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3, help="each has four new problems")
    args = parser.parse_args()
    pools = workloads.math_candidates(args.data, args.rounds * CLIENTS // 8, "service")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workloads.save_model(model := Path(folder))
        service, scorer = (
            stack.enter_context(background_service(model, ServeConfig(port=0))),
            Scorer.load(model),
        )
        ways = {
            "The service": over_http(Client(service.url, timeout=3600)),
            "`Scorer` in process, one call": in_process(scorer),
            "FastAPI and transformers": over_http(
                Client(plain_server(model, stack), timeout=3600, retries=9)
            ),
        }
        seconds, waits, tokens = {name: [] for name in ways}, {name: [] for name in ways}, 0
        for way in ways.values():
            way([Item(prompt="Warm up.", steps=["Once."])])
        for number in range(args.rounds):
            items = [item for pool in pools[number :: args.rounds] for item in pool]
            # A pool can hold the same solution twice, which a cache would answer for nothing.
            items = list({item.model_dump_json(): item for item in items}.values())
            random.Random(number).shuffle(items)
            tokens += sum(scorer.encode(item).tokens for item in items)
            results = []
            for name in np.roll(list(ways), number):  # so that each goes first in turn
                start = time.perf_counter()
                scores, latencies = ways[name](items)
                seconds[name].append(time.perf_counter() - start)
                waits[name] += latencies
                results.append(np.concatenate(scores))
                print(f"{name}: {seconds[name][-1]:.1f} s for {len(items)} traces", file=sys.stderr)
            assert np.ptp(results, axis=0).max() < 1e-4
    header(
        "Scored by",
        "Seconds in each round",
        "Tokens a second",
        "The service's ratio to it",
        "p50, s",
        "p99, s",
    )
    for name, spent in seconds.items():
        percentiles = [
            f"{np.percentile(waits[name], share):.1f}" if waits[name] else "" for share in (50, 99)
        ]
        ratio = sum(spent) / sum(seconds["The service"])
        row(
            name,
            ", ".join(f"{one:.1f}" for one in spent),
            f"{tokens / sum(spent):.0f}",
            f"{ratio:.2f}",
            *percentiles,
        )


if __name__ == "__main__":
    main()
