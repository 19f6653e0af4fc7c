"""The service as a child process that cannot outlive its parent."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from prm.cluster.processes import descendants, kill
from prm.errors import InputError, PRMError
from prm.scorers.calls import ADMIN_KEY_VARIABLE
from prm_serve.config import ServeConfig
from prm_serve.routes.keys import Keys
from prm_serve.server import serving

_STOPS = signal.SIGTERM, signal.SIGUSR1


@dataclass(frozen=True)
class RunningService:
    url: str
    pid: int
    admin_key: str = field(repr=False)


@contextmanager
def background_service(
    model: str | Path, config: ServeConfig, gpus: str | None = None
) -> Iterator[RunningService]:
    """Ray changes its process's environment, so a caller with other work to do keeps it apart."""
    admin_key = secrets.token_urlsafe(32)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops the child in order
    ) as child:
        assert child.stdin and child.stdout
        started = set()
        try:
            order = {
                "model": str(model),
                "config": config.model_dump(mode="json", exclude_unset=True) | {"policy": config.policy},
                "admin_key": admin_key,
                "gpus": gpus,
            }
            print(json.dumps(order), file=child.stdin, flush=True)
            reply = json.loads(child.stdout.readline() or '{"error": "The service died while starting."}')
            if "error" in reply:
                raise (InputError if reply.get("mistake") else PRMError)(reply["error"])
            started = descendants(child.pid)
            yield RunningService(reply["url"], child.pid, admin_key)
        finally:
            started |= descendants(child.pid)
            try:
                with suppress(subprocess.TimeoutExpired, BrokenPipeError):
                    child.stdin.close()
                    child.wait(timeout=20)
            finally:
                child.kill()
                kill(started)


def _child() -> None:
    # Keep the reply's pipe from Ray's processes and their prints.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    order = json.loads(sys.stdin.readline())
    for number in _STOPS:
        signal.signal(number, _stop)
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    try:
        config, os.environ[ADMIN_KEY_VARIABLE] = ServeConfig(**order["config"]), order["admin_key"]
        keys = Keys.from_environment(config.keys)
        with serving(order["model"], config, keys, gpus=order["gpus"]) as service:
            print(json.dumps({"url": service.url}), file=replies)
            service.watch()
    except PRMError as error:
        with suppress(BrokenPipeError):
            print(json.dumps({"error": str(error), "mistake": isinstance(error, InputError)}), file=replies)


def _stop(*_: object) -> None:
    for number in _STOPS:
        signal.signal(number, lambda *_: None)  # a second one must not break off the cleaning up
    sys.exit(0)


def _stop_when_input_closes() -> None:
    """The pipe closes however the parent ends, `kill -9` included."""
    while os.read(0, 1024):
        pass
    # Not SIGTERM, which Ray handles itself while it starts.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


if __name__ == "__main__":
    _child()
