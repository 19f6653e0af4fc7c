"""Counting a Ray's GPUs, and asking it for them."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prm.cluster import HIDE_GPUS, is_private, require_alive
from prm.errors import InputError

HOLD_SECONDS = 120


def gpus_needed(processes: int, share: float | None) -> int:
    """Whole GPUs for processes with this share each, by default one. A fraction cannot span two GPUs."""
    share = 1 if share is None else share
    return math.ceil(processes / _on_one(share)) if 0 < share < 1 else round(processes * share)


def room_for(share: float) -> int:
    """How many processes with this share fit the nodes that are up. None can span two nodes."""
    counts = [node["Resources"].get("GPU", 0) for node in _nodes()]
    return sum(int(count * _on_one(share) if share < 1 else count // share) for count in counts)


def shared_out(processes: int, gpus: float) -> float:
    """The share, at most one GPU, that lets so many processes fit. Ray counts in ten-thousandths."""
    return math.floor(1e4 / math.ceil(processes / gpus)) / 1e4


def can_grow() -> bool:
    """KubeRay and Ray's own autoscaler name each node's group. Ray does not tell which groups there are."""
    return any("ray.io/node-group" in node.get("Labels", {}) for node in _nodes())


def actor_options(share: float) -> dict[str, Any]:
    """A private Ray hides GPUs by itself. A runtime environment would need bash on the PATH."""
    hidden = {} if share or is_private() else {"runtime_env": {"env_vars": HIDE_GPUS}}
    return {"num_cpus": 0, "num_gpus": share, **hidden}


def gpus_here() -> int:
    """Those that Ray has on this process's node."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    return sum(int(node["Resources"].get("GPU", 0)) for node in _nodes() if node["NodeID"] == here)


@contextmanager
def held_gpus(count: int) -> Iterator[list[str]]:
    """Take GPUs of this node from Ray, for processes that are not its own. Gives their CUDA names."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    holder = ray.remote(GpuHolder).options(**actor_options(count), scheduling_strategy=here).remote()
    try:
        call, deadline = holder.names.remote(), time.monotonic() + HOLD_SECONDS
        while ray.wait([call], timeout=1)[1]:
            require_alive()
            if time.monotonic() > deadline:
                raise InputError(
                    f"{count} GPUs are needed on this machine, but Ray has fewer free here. Stop the jobs "
                    "that use them, or lower nproc."
                )
        yield ray.get(call)
    finally:
        ray.kill(holder)


class GpuHolder:
    def names(self) -> list[str]:
        import ray

        return sorted(map(str, ray.get_gpu_ids()))


def _on_one(share: float) -> int:
    return math.floor(1 / share + 1e-9)


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]
