"""Keeping torch's threads from spinning on cores that other programs want too.

A thread that waits for its team spins for milliseconds, and so keeps the core from the one it waits for.
GNU OpenMP's manual says that it hardly spins while it has more threads than there are cores. So on crowded
cores we park spare teams. Unlike fewer threads, that changes no result, and it works after torch's import.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

INTERVAL_SECONDS = 0.25
CROWDED = 0.15  # seconds that this process's threads wait for a core, in each second
CALM_SECONDS = 3.0


class _Cores:
    def __init__(self) -> None:
        self.parked: threading.Event | None = None
        self._lock = threading.Lock()
        self._looked = self._crowded = time.monotonic()
        self._waited = _waited()

    def look(self) -> None:
        now = time.monotonic()
        if now - self._looked < INTERVAL_SECONDS or torch.get_num_threads() == 1:
            return
        with self._lock:
            before, self._waited = self._waited, _waited()
            if self._waited - before > CROWDED * max(now - self._looked, INTERVAL_SECONDS):
                self._crowded, self.parked = now, self.parked or _park()
            elif self.parked and now - self._crowded > CALM_SECONDS:
                self.parked.set()
                self.parked = None
            self._looked = now


def _waited() -> float:
    """As Linux counts it; elsewhere 0."""
    nanoseconds = 0
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError):  # it may have ended
                nanoseconds += int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9


def _park() -> threading.Event:
    """The teams last until the event is set."""
    leave, helpers = threading.Event(), torch.get_num_threads() - 1

    def team() -> None:
        torch.ones(2**16).sum()  # just large enough to be shared out
        leave.wait()

    cores = len(os.sched_getaffinity(0))
    for _ in range(min((cores - 1) // helpers, 64)):
        threading.Thread(target=team, daemon=True, name="prm-parked").start()
    return leave


# Call it often while computing on a CPU. It costs a look at the clock.
share_cores = _Cores().look
