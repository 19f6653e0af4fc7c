"""Leaving the caller's process as it was found."""

import os
import random
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def restoring() -> Iterator[None]:
    """Ray and DeepSpeed change the environment, Python's random state and the handler of SIGTERM."""
    environment, state, handler = dict(os.environ), random.getstate(), signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        random.setstate(state)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def showing_gpus(gpus: str | None) -> Iterator[None]:
    """Processes that are started within the block see only these GPUs; with None, those of this process."""
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    try:
        yield
    finally:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if before is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = before
