"""Labelling on Ray. Ray restarts a worker that dies, and gives it its chunk again."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from prm.cluster import joined_ray, local_ray
from prm.errors import InputError, PRMError
from prm.labelling.labeller import Labelled, Task
from prm.labelling.workers import Label, Setup, Workers
from prm.policies.base import ServerConfig
from prm.policies.named import is_url

# A chunk that kills its worker this often would do so for ever.
RETRIES = 3
PLACEMENT_SECONDS = 300


class LabelWorker:
    def __init__(self, setup: Setup, threads: int, folder: str) -> None:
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

    def label(self, tasks: Sequence[Task]) -> list[Labelled]:
        self.load()  # it may have been restarted
        assert self._label
        return self._label(tasks)


@contextmanager
def ray_workers(setup: Setup) -> Iterator[Workers]:
    config = setup.label
    # Ray reports a dead worker on stdout, which is for the summary.
    with redirect_stdout(sys.stderr), joined_ray(config.cluster) if config.cluster else local_ray():
        import ray

        resources = ray.cluster_resources()
        gpus, cpus = ray.available_resources().get("GPU", 0), resources.get("CPU", 1)
        if resources.get("GPU") and not (gpus or setup.threaded or config.gpus == 0):
            raise InputError("All of Ray's GPUs are in use. Free one, or set label.gpus=0 to label on CPUs.")
        count = config.workers or int(gpus) or 1
        if is_url(setup.policy):
            count = min(count, setup.sampling.server.concurrency)
        share = 1 / math.ceil(count / gpus) if gpus and not setup.threaded else 0
        share = share if config.gpus is None else config.gpus
        if share * count > gpus:
            raise InputError(
                f"{count} workers with {share:g} GPUs each need more than the {gpus:g} that Ray has free."
            )
        setup = _divided(setup, count)
        slots = setup.sampling.server.concurrency if setup.threaded else 1
        worker = ray.remote(LabelWorker).options(
            num_cpus=0,
            num_gpus=share,
            scheduling_strategy="SPREAD",
            max_restarts=-1,
            max_task_retries=RETRIES,
            max_concurrency=slots,
            runtime_env={"env_vars": _keys(setup)} if config.cluster else None,
        )
        threads = max(1, int(min(cpus // count, os.cpu_count() or 1)))
        actors = [worker.remote(setup, threads, str(Path.cwd())) for _ in range(count)]
        calls = [actor.placed.remote() for actor in actors]
        if waiting := ray.wait(calls, num_returns=count, timeout=PLACEMENT_SECONDS)[1]:
            raise PRMError(f"Ray found no place for {len(waiting)} of {count} workers. Ask for fewer.")
        try:
            ray.get([actor.load.remote() for actor in actors])
        except ray.exceptions.RayError as error:
            raise _cause(error) from None
        idle = deque(actors * slots)

        def submit(tasks: Sequence[Task]) -> Future[list[Labelled]]:
            actor, result = idle.popleft(), Future[list[Labelled]]()

            def finish(call: Future[list[Labelled]]) -> None:
                idle.append(actor)
                if error := call.exception():
                    result.set_exception(_cause(error))
                else:
                    result.set_result(call.result())

            actor.label.remote(tasks).future().add_done_callback(finish)
            return result

        yield Workers(submit, count * slots)


def _divided(setup: Setup, workers: int) -> Setup:
    """A server's concurrency is a bound on all workers together."""

    def share(holder: Any) -> Any:
        server: ServerConfig = holder.server
        fewer = server.model_copy(update={"concurrency": max(1, server.concurrency // workers)})
        return holder.model_copy(update={"server": fewer})

    label = setup.label.model_copy(update={"judge": setup.label.judge and share(setup.label.judge)})
    return replace(setup, sampling=share(setup.sampling), label=label)


def _keys(setup: Setup) -> dict[str, str]:
    judge = setup.label.judge
    models = [(setup.policy, setup.sampling.server), *([(judge.model, judge.server)] if judge else [])]
    names = [server.api_key_env for model, server in models if is_url(model)]
    return {name: os.environ[name] for name in names if name in os.environ}


def _cause(error: BaseException) -> BaseException:
    if isinstance(cause := getattr(error, "cause", None), PRMError):
        return cause
    return PRMError(f"A worker failed. Run the command again to go on. {error}")
