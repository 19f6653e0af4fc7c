"""Which GPUs of this machine the ranks, the PRM and the sampling workers get."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice

import torch

from prm.cluster import joined_ray
from prm.cluster.gpus import can_grow, gpus_here, gpus_needed, held_gpus
from prm_train.engine.launch import launch_variables
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.setup import Placement, ServiceNeeds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demand:
    """Whole GPUs for each part."""

    ranks: int
    service: int = 0
    workers: int = 0

    @property
    def total(self) -> int:
        return self.ranks + self.service + self.workers


def divide_gpus(gpus: Sequence[str], demand: Demand) -> Placement:
    """The ranks have the first GPUs, and the others count back from the last. They meet if there are few."""
    backwards = cycle(reversed(gpus))
    service = tuple(islice(backwards, min(demand.service, len(gpus))))
    return Placement(tuple(gpus), service, tuple(islice(backwards, min(demand.workers, len(gpus)))))


@contextmanager
def placed(
    config: SelfPlayConfig, nproc: int, service: ServiceNeeds | None
) -> Iterator[tuple[SelfPlayConfig, Placement]]:
    """The settings with their number of workers, and the GPUs of each part.

    `nproc` counts a retraining's ranks too. `service` is None if the run does not choose the PRM's place.
    """
    launch, gpus, needs = launch_variables(), visible_gpus(), service or ServiceNeeds(0)
    ranks = int(launch.get("LOCAL_WORLD_SIZE", len(gpus))) if launch else nproc
    cluster = config.cluster or needs.cluster
    # A GPU that looks spare may hold the user's own service, and one node's would idle all other nodes.
    if config.workers is None and service and not (cluster or launch or config.sampler_url):
        config = config.but(workers=max(0, min(len(gpus) - ranks - needs.gpus, config.problems)))
    workers = gpus_needed(config.workers or (1 if config.cluster else 0), config.gpus)
    here = Demand(ranks, 0 if needs.cluster else needs.gpus, 0 if config.cluster else workers)
    with ExitStack() as stack:
        held = False
        if cluster and not launch and not cluster.startswith("ray://"):
            stack.enter_context(joined_ray(cluster))
            if held := _can_spare(here.total, ranks + needs.gpus + workers):
                gpus = stack.enter_context(held_gpus(here.total))
            else:
                stack.close()
        if 1 < len(gpus) < here.total and here.total > ranks:
            log.warning(
                "Self-play would use %d GPUs on this machine, but has %d, so some of its processes share a "
                "GPU.",
                here.total,
                len(gpus),
            )
        yield config, divide_gpus(gpus, here)._replace(held=held)


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [*map(str, range(count))]


def _can_spare(here: int, in_all: int) -> bool:
    """Whether Ray can give up so many of this machine's GPUs, and still place the run's other parts."""
    import ray

    if not (present := gpus_here()):
        return False
    if here <= present and (in_all <= ray.available_resources().get("GPU", 0) or can_grow()):
        return True
    log.warning(
        "Ray has too few free GPUs to reserve some for training, so Ray's actors may share GPUs with the "
        "training ranks."
    )
    return False
