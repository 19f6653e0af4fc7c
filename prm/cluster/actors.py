"""Ray actors that each hold a model. Ray restarts one that dies, and gives it its call again."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from prm.cluster import joined_ray, local_ray, require_alive
from prm.cluster.gpus import actor_options, can_grow, room_for, shared_out
from prm.errors import InputError, PRMError

log = logging.getLogger(__name__)

# A call that kills its worker this often would do so for ever.
RETRIES = 3
PLACEMENT_SECONDS = 300
GROWTH_SECONDS = 1800  # a new node must boot, and pull an image of many gigabytes


@contextmanager
def ray_for_workers(cluster: str | None, **options: Any) -> Iterator[None]:
    # Ray reports a dead worker on stdout, which is for the summary.
    with redirect_stdout(sys.stderr), joined_ray(cluster) if cluster else local_ray(**options):
        yield


def count_workers(asked: int | None, share: float | None) -> int:
    """By default one for each free GPU, or as many as fit if each has several."""
    import ray

    free = ray.available_resources().get("GPU", 0)
    return asked or int(min(free // share, room_for(share)) if share and share > 1 else free) or 1


def place(
    worker: type,
    arguments: tuple[Any, ...],
    count: int,
    share: float | None,
    section: str,
    cluster: str | None,
    needs_gpu: bool = False,
    **options: Any,
) -> list[Any]:
    """Each gets its number of threads and then `arguments`, and has the methods `placed` and `load`."""
    import ray

    share, seconds = _share_and_patience(count, share, section, bool(cluster), needs_gpu)
    remote: Any = ray.remote(worker).options(
        **actor_options(share),
        scheduling_strategy="SPREAD",
        max_restarts=-1,
        max_task_retries=RETRIES,
        **options,
    )
    threads = max(1, int(min(ray.cluster_resources().get("CPU", 1) // count, os.cpu_count() or 1)))
    actors = [remote.remote(threads, *arguments) for _ in range(count)]
    calls = [actor.placed.remote() for actor in actors]
    deadline = time.monotonic() + seconds
    while waiting := ray.wait(calls, num_returns=count, timeout=1)[1]:
        require_alive()
        if time.monotonic() > deadline:
            raise PRMError(
                f"Ray found no place for {len(waiting)} of {count} workers with {share:g} GPUs each. Ask "
                f"for fewer workers, or set {section}.gpus=0 to use CPUs."
            )
    results_of([actor.load.remote() for actor in actors])
    return actors


def _share_and_patience(
    count: int, share: float | None, section: str, on_cluster: bool, needs_gpu: bool
) -> tuple[float, float]:
    """Each worker's GPUs, and how many seconds to wait for them."""
    import ray

    present, free = ray.cluster_resources().get("GPU", 0), ray.available_resources().get("GPU", 0)
    grows = on_cluster and can_grow()
    # A cluster with no GPU at all may still have an autoscaler that we cannot see.
    waits = grows or (on_cluster and not present)
    if share is None:
        if not free and (grows or (waits and needs_gpu)):
            share = 1
        elif present and not free:
            raise InputError(f"All of Ray's GPUs are in use. Free one, or set {section}.gpus=0 to use CPUs.")
        else:
            share = shared_out(count, free) if free else 0
    if not share or (share * count <= free + 1e-9 and count <= room_for(share)):
        return share, PLACEMENT_SECONDS
    lack = f"{count} workers with {share:g} GPUs each do not fit the {free:g} GPUs that Ray has free."
    if not waits:
        raise InputError(lack)
    log.warning("%s Waiting for the cluster to grow. To use CPUs, set %s.gpus=0.", lack, section)
    return share, GROWTH_SECONDS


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
    return PRMError(f"A worker failed. Run the command again to resume. {error}")
