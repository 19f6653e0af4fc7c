"""A copy of the model. It batches what the gateway sends, and never computes on its event loop."""

import asyncio
import gc
import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import ray
from ray import serve

from prm.cluster import keep_replica_on_loopback
from prm.errors import InputError, PRMError
from prm.scorers.base import StepScorer
from prm.scorers.named import is_remote_critic, open_scorer, open_successor, pinned, release_memory
from prm.scorers.tagged import Tagged
from prm.scoring import Aggregate, Item, ModelInfo
from prm.settings import is_critic
from prm_serve.config import AppConfig
from prm_serve.replicas.batching import BatchReport, Outcomes, as_work, own_usage
from prm_serve.replicas.lanes import LANES, Lane, lane_of
from prm_serve.replicas.pointer import Pointer, Source
from prm_serve.replicas.trial import trial_entries, try_out


@dataclass(frozen=True)
class Reply:
    outcomes: Outcomes
    replica: int
    batches: list[BatchReport]  # each is reported once, in any reply
    cache_hits: int  # tokens, since the last reply


class Replica:
    """Every call names its checkpoint, so no reply depends on when a swap reached this replica."""

    def __init__(self, pointer: Pointer, config: AppConfig) -> None:
        keep_replica_on_loopback()
        if not is_remote_critic(pointer.start.model):
            prepare_torch(config)
        self._config = config
        self._hits: dict[str | None, int] = {}  # that were reported, for each version
        self._revision: str | None = None
        self._reports: list[BatchReport] = []
        self._lanes = [Lane(config, self._reports.append) for _ in range(LANES)]
        scorers = self._load(pointer.read())
        self._scorers = {scorers[0].info().model_version: scorers}  # one for each lane
        self._loading = asyncio.Lock()
        self._trial: Future[None] | None = None

    async def score(self, source: Source, items: Sequence[Item | Tagged], aggregate: Aggregate) -> Reply:
        """A piece at a time, so that a large request takes turns with others and is never all in tokens."""
        number, outcomes, counted = lane_of(items), Outcomes(), set[int]()
        lane, scorer = self._lanes[number], (await self._scorer(source))[number]
        works = as_work(scorer, map(scorer.encode, items), aggregate, lane.budget)
        pieces = ((work, own_usage(work, counted)) for work in works)
        while len(outcomes) < len(items):
            work, usages = await asyncio.wrap_future(lane.encoding.submit(next, pieces))
            if isinstance(scored := await lane.score(work), Exception):
                await self._suspect(lane, scorer)
                raise PRMError(f"Scoring failed: {scored}")
            outcomes += zip((result for result, _ in scored), usages, strict=True)
        reports = [self._reports.pop() for _ in range(len(self._reports))]
        hits = scorer.cache_use()[1]
        told, self._hits[source.version] = self._hits.get(source.version, 0), hits
        return Reply(outcomes, _rank(), reports, max(0, hits - told))

    async def load(self, source: Source) -> tuple[Source, ModelInfo]:
        """Hold this checkpoint too. The source that is returned leads to the same weights at any time."""
        scorer = (await self._scorer(source))[0]
        if source.first:
            source = replace(source, revision=self._revision)
        name = Path(source.model).name if os.path.isabs(source.model) else source.model
        # A critic's URL may hold a key.
        info = scorer.info().model_copy(update={} if is_critic(source.model) else {"name": name})
        return replace(source, version=info.model_version), info

    async def keep_only(self, version: str) -> None:
        if set(self._scorers) - {version}:
            self._scorers = {key: held for key, held in self._scorers.items() if key == version}
            await asyncio.to_thread(release_memory)

    async def status(self) -> dict[str, Any]:
        return {
            "replica": _rank(),
            "model_versions": list(self._scorers),
            "cache_bytes": sum(scorers[0].cache_use()[0] for scorers in self._scorers.values()),
            "gpus": [str(gpu) for gpu in ray.get_gpu_ids()],
        }

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if (
            silence := max(lane.heartbeat.silent_seconds for lane in self._lanes)
        ) > self._config.stall_seconds:
            raise PRMError(f"The model has made no progress for {silence:.0f} seconds.")
        if self._trial and self._trial.done():
            self._trial.result()

    async def _suspect(self, lane: Lane, scorer: StepScorer) -> None:
        """A GPU's error can outlast the request that met it, so try the model on something easy."""
        entries = await asyncio.wrap_future(lane.encoding.submit(trial_entries, scorer))
        self._trial = lane.inference.submit(lane.heartbeat.run, try_out, scorer, entries)

    async def _scorer(self, source: Source) -> list[StepScorer]:
        if source.version not in self._scorers:
            async with self._loading:
                if source.version is None and source.first and self._scorers:
                    return next(iter(self._scorers.values()))
                if source.version not in self._scorers:
                    scorers = await asyncio.to_thread(self._load, source)
                    return self._scorers.setdefault(scorers[0].info().model_version, scorers)
        return self._scorers[source.version]

    def _load(self, source: Source) -> list[StepScorer]:
        if source.first:
            scorer = open_scorer(weights := pinned(source.model, self._config, source.revision), self._config)
            if Path(weights).parent.name == "snapshots":  # in the Hub's cache
                self._revision = Path(weights).name
        else:
            scorer = open_successor(Path(source.model), self._config)
        if source.version not in (None, scorer.info().model_version):
            raise InputError(
                f"{source.model} has changed since it went into service. Restore it, or restart the service."
            )
        try_out(scorer, trial_entries(scorer))
        return scorer.for_threads([lane.heartbeat.beat for lane in self._lanes])


def prepare_torch(config: AppConfig) -> None:
    _import_model_code()
    import torch

    torch.set_num_threads(config.threads or _share_of_cores(config.max_replicas + config.has_local_policy))


def _import_model_code() -> None:
    """Without collections, which slow the start; and frozen, so that later ones hold up no request."""
    gc.disable()
    try:
        import_module("prm.scorers.local")
    finally:
        gc.freeze()
        gc.enable()


def _rank() -> int:
    rank = serve.get_replica_context().rank
    return int(rank.rank) if rank else 0


def _share_of_cores(replicas: int) -> int:
    """Ray would give each replica one thread, however many cores are idle."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // replicas)
