"""Ray actors that each hold a model. Ray restarts one that dies, and gives it its call again."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from prm.cluster import joined_ray, local_ray, require_alive
from prm.errors import InputError, PRMError

# A call that kills its worker this often would do so for ever.
RETRIES = 3
PLACEMENT_SECONDS = 300


@contextmanager
def ray_for_workers(cluster: str | None, **options: Any) -> Iterator[None]:
    # Ray reports a dead worker on stdout, which is for the summary.
    with redirect_stdout(sys.stderr), joined_ray(cluster) if cluster else local_ray(**options):
        yield


def count_workers(asked: int) -> int:
    """By default one for each free GPU."""
    import ray

    return asked or int(ray.available_resources().get("GPU", 0)) or 1


def place(
    worker: type, arguments: tuple[Any, ...], count: int, share: float | None, section: str, **options: Any
) -> list[Any]:
    """Each gets its number of threads and then `arguments`, and has the methods `placed` and `load`."""
    import ray

    resources, gpus = ray.cluster_resources(), ray.available_resources().get("GPU", 0)
    if resources.get("GPU") and not gpus and share != 0:
        raise InputError(f"All of Ray's GPUs are in use. Free one, or set {section}.gpus=0 to use CPUs.")
    if share is None:
        share = 1 / math.ceil(count / gpus) if gpus else 0
    if share * count > gpus + 1e-9:
        raise InputError(
            f"{count} workers with {share:g} GPUs each need more than the {gpus:g} that Ray has free."
        )
    remote: Any = ray.remote(worker).options(
        num_cpus=0,
        num_gpus=share,
        scheduling_strategy="SPREAD",
        max_restarts=-1,
        max_task_retries=RETRIES,
        **options,
    )
    threads = max(1, int(min(resources.get("CPU", 1) // count, os.cpu_count() or 1)))
    actors = [remote.remote(threads, *arguments) for _ in range(count)]
    calls = [actor.placed.remote() for actor in actors]
    deadline = time.monotonic() + PLACEMENT_SECONDS
    while waiting := ray.wait(calls, num_returns=count, timeout=1)[1]:
        require_alive()
        if time.monotonic() > deadline:
            raise PRMError(f"Ray found no place for {len(waiting)} of {count} workers. Ask for fewer.")
    results_of([actor.load.remote() for actor in actors])
    return actors


def results_of(calls: list[Any]) -> list[Any]:
    import ray

    while ray.wait(calls, num_returns=len(calls), timeout=1)[1]:
        require_alive()
    try:
        return list(ray.get(calls))
    except ray.exceptions.RayError as error:
        raise own_error(error) from None


def own_error(error: BaseException) -> BaseException:
    if isinstance(cause := getattr(error, "cause", None), PRMError):
        return cause
    return PRMError(f"A worker failed. Run the command again to go on. {error}")
