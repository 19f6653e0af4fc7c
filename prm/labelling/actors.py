"""Labelling on Ray. Ray restarts a worker that dies, and gives it its chunk again."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from prm.cluster import require_alive
from prm.cluster.actors import count_workers, own_error, place, ray_for_workers
from prm.errors import InputError
from prm.labelling.labeller import Labelled, NumberedProblem
from prm.labelling.setup import Label, LabelSetup, Workers
from prm.policies.api import key_variable
from prm.policies.base import ServerConfig
from prm.settings import is_url


class LabelWorker:
    def __init__(self, threads: int, setup: LabelSetup, folder: str, keys: dict[str, str]) -> None:
        os.environ.update(keys)  # not through a runtime_env, which Ray logs and shows
        os.environ["OMP_NUM_THREADS"] = str(threads)  # torch is not imported yet
        if os.path.isdir(folder):
            os.chdir(folder)  # for relative paths, and the user's verifier
        self._setup, self._stack, self._lock = setup, ExitStack(), threading.Lock()
        self._label: Label | None = None

    def placed(self) -> None:
        """Returns once Ray has found this worker a place."""

    def load(self) -> None:
        # Not in the constructor, whose errors reach the caller only as a dead actor.
        with self._lock:
            self._label = self._label or self._stack.enter_context(self._setup.open())

    def label(self, problems: Sequence[NumberedProblem]) -> list[Labelled]:
        self.load()  # it may have been restarted
        assert self._label
        return self._label(problems)


@contextmanager
def ray_workers(setup: LabelSetup) -> Iterator[Workers]:
    config = setup.label
    if numbered := [device for device in setup.devices if device and ":" in device]:
        raise InputError(
            f"Ray gives workers their GPUs, so the device cannot be {numbered[0]}. To choose GPUs, set "
            "CUDA_VISIBLE_DEVICES."
        )
    if config.gpus == 0 and "cuda" in setup.devices:
        raise InputError("label.gpus=0 means CPUs, but a model's device is cuda. Leave one of them out.")
    with ray_for_workers(config.cluster):
        count = count_workers(config.workers, config.gpus)
        if is_url(setup.policy):
            count = min(count, setup.sampling.server.concurrency)
        setup = _divided(setup, count)
        slots = setup.sampling.server.concurrency if setup.threaded else 1
        actors = place(
            LabelWorker,
            (setup, str(Path.cwd()), _keys(setup)),
            count,
            config.gpus if setup.devices - {"cpu"} else config.gpus or 0,
            "label",
            config.cluster,
            needs_gpu="cuda" in setup.devices,
            max_concurrency=slots,
        )
        idle = deque(actors * slots)

        def submit(problems: Sequence[NumberedProblem]) -> Future[list[Labelled]]:
            actor, result = idle.popleft(), Future[list[Labelled]]()

            def finish(call: Future[list[Labelled]]) -> None:
                idle.append(actor)
                if error := call.exception():
                    result.set_exception(own_error(error))
                else:
                    result.set_result(call.result())

            actor.label.remote(problems).future().add_done_callback(finish)
            return result

        yield Workers(submit, count * slots, require_alive)


def _divided(setup: LabelSetup, workers: int) -> LabelSetup:
    """A server's concurrency is a bound on all workers together."""

    def share(holder: Any) -> Any:
        server: ServerConfig = holder.server
        fewer = server.but(concurrency=max(1, server.concurrency // workers))
        return holder.but(server=fewer)

    label = setup.label.but(reviewer=setup.label.reviewer and share(setup.label.reviewer))
    judging = setup.verifier.judging
    verifier = replace(setup.verifier, judging=judging.but(judges=[*map(share, judging.judges)]))
    return replace(setup, sampling=share(setup.sampling), label=label, verifier=verifier)


def _keys(setup: LabelSetup) -> dict[str, str]:
    judges = filter(None, [setup.label.reviewer, *setup.verifier.judging.judges])
    models = [(setup.policy, setup.sampling.server), *((judge.model, judge.server) for judge in judges)]
    names = [key_variable(model, server) for model, server in models if is_url(model)]
    return {name: os.environ[name] for name in filter(None, names) if name in os.environ}
