"""Two replicas under load, through swaps and a killed replica: is every score right, and is memory flat?

Give it a finished quickstart folder: it swaps between that run's PRMs.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from timing import header, row

from prm import Client, Item, Scorer, Scores, ServiceError
from prm.tasks import arithmetic
from prm_serve.background import background_service
from prm_serve.config import ServeConfig

CLIENTS, SWAPS = 32, 10


def traces(count: int) -> list[Item]:
    """Four for each problem, three of them with one step spoiled."""
    rng, items = random.Random(0), []
    for problem in arithmetic.generate(count // 4, seed=1):
        for spoiled in range(4):
            steps = arithmetic.solve(problem.prompt)
            if spoiled:
                steps[spoiled] = f"{steps[spoiled].rpartition(' ')[0]} {rng.randrange(20)}"
            items.append(Item(prompt=problem.prompt, steps=steps))
    return items


def processes(pid: int) -> dict[str, list[psutil.Process]]:
    kinds: dict[str, list[psutil.Process]] = {"Replica": [], "Gateway": [], "Proxy": [], "": []}
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            title = process.cmdline()[0].replace("ServeReplica", "")
            kinds[next(kind for kind in kinds if kind in title)].append(process)
    return kinds


def memory(pid: int) -> list[str]:
    """Proportional set size, which counts a shared page once."""
    sizes = {
        kind: [p.memory_full_info().pss / 2**20 for p in found] for kind, found in processes(pid).items()
    }
    each = " and ".join(f"{size:.0f}" for size in sizes.pop("Replica"))
    return [each, *(f"{sum(values):.0f}" for values in sizes.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--requests", type=int, default=20_000)
    args = parser.parse_args()
    items, stride = traces(args.requests), args.requests // (SWAPS + 1)
    sources = [args.run / "prm", *sorted(args.run.glob("selfplay/prm-*"))]
    with tempfile.TemporaryDirectory() as folder:
        models = [shutil.copytree(source, Path(folder, str(number))) for number, source in enumerate(sources)]
        config = ServeConfig(port=0, replicas=2, cache_mb=32, models_dir=Path(folder))
        with (
            background_service(models[0], config) as service,
            Client(service.url, admin_key=service.admin_key) as client,
            ThreadPoolExecutor(CLIENTS) as clients,
        ):

            def send(item: Item) -> tuple[Scores | None, float]:
                start = time.perf_counter()
                try:
                    return client.score([item]), time.perf_counter() - start
                except ServiceError as error:
                    print(error, file=sys.stderr)
                    return None, time.perf_counter() - start

            start, sent = time.perf_counter(), [clients.submit(send, item) for item in items]
            header("Requests", "Then", "Replicas, MiB", "Gateway", "Proxy", "The rest of Ray")
            for swap in range(1, SWAPS + 1):
                sent[swap * stride].result()
                row(
                    f"{swap * stride:,}",
                    "a kill, and a swap" if swap == 4 else "a swap",
                    *memory(service.pid),
                )
                if swap == 4:
                    processes(service.pid)["Replica"][0].kill()
                client.swap(models[swap % len(models)].name)
            replies, waits = zip(*(one.result() for one in sent), strict=True)
            seconds = time.perf_counter() - start
            row(f"{len(items):,}", "", *memory(service.pid))

        errors = []
        for scorer in map(Scorer.load, models):
            own = [
                (i, r)
                for i, r in zip(items, replies, strict=True)
                if r and r.model_version == scorer.model_version
            ]
            for (_, reply), right in zip(own, scorer.score([item for item, _ in own]).require(), strict=True):
                errors.append(np.abs(np.subtract(reply.require()[0].scores, right.scores)).max())
    versions = Counter(reply.model_version for reply in replies if reply)
    print(f"\nLost: {replies.count(None)}. Checked: {len(errors):,}, from {len(versions)} models.")
    print(f"Wrong by over 1e-4: {sum(error > 1e-4 for error in errors)}; at most {max(errors):.1e}.")
    p50, p99, longest = np.percentile(waits, [50, 99, 100])
    print(f"{len(items) / seconds:.0f} a second; p50 {p50:.2f} s, p99 {p99:.2f} s, at most {longest:.1f} s.")


if __name__ == "__main__":
    main()
