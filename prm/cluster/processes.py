"""Ending the processes that we started."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def descendants(pid: int | None = None) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def is_running(process: psutil.Process | int) -> bool:
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(processes: Iterable[psutil.Process]) -> None:
    """End them and their descendants. Each is stopped first, so that none starts another unseen."""
    stopped, waiting = set[psutil.Process](), set(processes)
    try:
        while waiting:
            stopped.add(process := waiting.pop())
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                waiting |= set(process.children()) - stopped
    finally:
        for process in stopped | waiting:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    psutil.wait_procs(list(stopped), timeout=1)
