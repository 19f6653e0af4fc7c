"""Sampling on Ray. Every call names its weights, so a worker that Ray has restarted catches up."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from prm.cluster import require_alive
from prm.cluster.actors import count_workers, place, ray_for_workers, results_of
from prm.model.loading import default_device
from prm.model.spreading import devices_for, spread
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm_train.config import EngineConfig
from prm_train.models.policy import TrainedPolicy
from prm_train.selfplay.setup import SelfPlaySetup


class SamplingWorker:
    def __init__(self, threads: int, name: str, config: EngineConfig, sampling: SamplingConfig) -> None:
        torch.set_num_threads(threads)
        self._setup = name, config, sampling
        self._loaded: tuple[LocalPolicy, list[Tensor]] | None = None
        self._weights: Any = None

    def placed(self) -> None:
        """Returns once Ray has found this worker a place."""

    def load(self) -> None:
        if not self._loaded:
            name, config, sampling = self._setup
            policy = TrainedPolicy(name, config.model_copy(update={"zero": 0}), 0, None)
            spread(policy.model, devices_for(policy.model, default_device(), None))
            sampler = LocalPolicy(policy.model, policy.tokenizer, sampling)
            self._loaded = sampler, policy.trained

    @torch.no_grad()
    def generate(self, weights: list[Any], requests: Sequence[Request]) -> list[list[Completion]]:
        """The weights' reference comes in a list, or Ray would fetch them for every call."""
        import ray

        self.load()
        assert self._loaded
        sampler, trained = self._loaded
        if weights != self._weights:
            for ours, theirs in zip(trained, ray.get(weights[0]), strict=True):
                ours.copy_(theirs)
            sampler.forget()
            self._weights = weights
        return sampler.generate(requests)


class RaySamplers:
    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors

    def push(self, weights: list[Tensor]) -> None:
        import ray

        require_alive()  # without its raylet, `put` would end this process before it could save
        self._weights = [ray.put(weights)]

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        count = len(self._actors)
        calls = [a.generate.remote(self._weights, requests[i::count]) for i, a in enumerate(self._actors)]
        parts = results_of(calls)
        return [parts[number % count][number // count] for number in range(len(requests))]


@contextmanager
def ray_samplers(setup: SelfPlaySetup) -> Iterator[RaySamplers]:
    config = setup.config
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # a rank must unwind, to end its Ray
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    gpus = ",".join(setup.placement.workers)
    # Weights need more than our usual object store.
    with ray_for_workers(config.cluster, gpus=gpus, object_store_memory=None):
        whole = config.but(zero=0, offload="none", deepspeed=None)  # a worker is no rank, and shards nothing
        arguments, count = (setup.policy, whole, setup.sampling), count_workers(config.workers, config.gpus)
        yield RaySamplers(place(SamplingWorker, arguments, count, config.gpus, "selfplay", config.cluster))
