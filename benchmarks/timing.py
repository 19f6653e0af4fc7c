"""Timing rivals in turn, so that a drift in the machine's speed falls on all of them."""

import sys
import time
from collections.abc import Callable
from statistics import median

import torch


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def medians(rivals: dict[str, Callable[[], float]], rounds: int, quiet: bool = False) -> dict[str, float]:
    """Each rival does its work once and returns the seconds that count."""
    taken: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            taken[name].append(rival())
            if not quiet:
                print(f"  {name}: {taken[name][-1]:.2f} s", file=sys.stderr, flush=True)
    return {name: median(values) for name, values in taken.items()}


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|", flush=True)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
