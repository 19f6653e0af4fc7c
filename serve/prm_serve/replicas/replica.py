"""A copy of the model. It batches what the gateway sends, and never computes on its event loop."""

import asyncio
import gc
import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from prm.cluster import keep_replica_on_loopback
from prm.errors import InputError, PRMError
from prm.model.config import ImportConfig, ScorerConfig
from prm.model.detection import find_prm
from prm.model.folders import is_local, read_spec
from prm.scorers.tagged import Tagged
from prm.scoring import Aggregate, Item, ModelInfo
from prm_serve.config import AppConfig
from prm_serve.replicas.batching import BatchReport, Outcomes, as_work, own_usage
from prm_serve.replicas.lanes import LANES, Lane, lane_of
from prm_serve.replicas.pointer import Pointer, Source
from prm_serve.replicas.trial import trial_entries, try_out

if TYPE_CHECKING:
    from prm.scorers.local import Scorer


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
        _import_model_code()
        import torch

        torch.set_num_threads(config.threads or _share_of_cores(config.max_replicas))
        self._config = config
        self._revision: str | None = None
        self._reports: list[BatchReport] = []
        self._lanes = [Lane(config, self._reports.append) for _ in range(LANES)]
        scorers = self._load(pointer.read())
        self._scorers = {scorers[0].model_version: scorers}  # one for each lane
        self._loading = asyncio.Lock()
        self._trial: Future[None] | None = None

    async def score(self, source: Source, items: Sequence[Item | Tagged], aggregate: Aggregate) -> Reply:
        """A piece at a time, so that a large request takes turns with others and is never all in tokens."""
        number, outcomes, counted = lane_of(items), Outcomes(), set[int]()
        lane, scorer = self._lanes[number], (await self._scorer(source))[number]
        entries = (item.encode(scorer) if isinstance(item, Tagged) else scorer.encode(item) for item in items)
        pieces = ((work, list(own_usage(work, counted))) for work in as_work(scorer, entries, aggregate))
        while len(outcomes) < len(items):
            work, usages = await asyncio.wrap_future(lane.encoding.submit(next, pieces))
            if isinstance(scored := await lane.score(work), Exception):
                await self._suspect(lane, scorer)
                raise PRMError(f"Scoring failed: {scored}")
            outcomes += zip((result for result, _ in scored), usages, strict=True)
        reports = [self._reports.pop() for _ in range(len(self._reports))]
        return Reply(outcomes, _rank(), reports, scorer.cache.take_hits())

    async def load(self, source: Source) -> tuple[Source, ModelInfo]:
        """Hold this checkpoint too. The source that is returned leads to the same weights at any time."""
        scorer = (await self._scorer(source))[0]
        if source.first:
            source = replace(source, revision=self._revision)
        name = Path(source.model).name if os.path.isabs(source.model) else source.model
        return replace(source, version=scorer.model_version), scorer.info().model_copy(update={"name": name})

    async def keep_only(self, version: str) -> None:
        if set(self._scorers) - {version}:
            self._scorers = {key: held for key, held in self._scorers.items() if key == version}
            await asyncio.to_thread(_release_memory)

    async def status(self) -> dict[str, Any]:
        return {
            "replica": _rank(),
            "model_versions": list(self._scorers),
            "cache_bytes": sum(scorers[0].cache.size for scorers in self._scorers.values()),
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

    async def _suspect(self, lane: Lane, scorer: "Scorer") -> None:
        """A GPU's error can outlast the request that met it, so try the model on something easy."""
        entries = await asyncio.wrap_future(lane.encoding.submit(trial_entries, scorer))
        self._trial = lane.inference.submit(lane.heartbeat.run, try_out, scorer, entries)

    async def _scorer(self, source: Source) -> "list[Scorer]":
        if source.version not in self._scorers:
            async with self._loading:
                if source.version is None and source.first and self._scorers:
                    return next(iter(self._scorers.values()))
                if source.version not in self._scorers:
                    scorers = await asyncio.to_thread(self._load, source)
                    return self._scorers.setdefault(scorers[0].model_version, scorers)
        return self._scorers[source.version]

    def _load(self, source: Source) -> "list[Scorer]":
        from prm.scorers.local import Scorer

        settings = self._config.model_dump(include=set(ScorerConfig.model_fields))
        if not source.first and read_spec(Path(source.model)):
            settings |= ImportConfig().model_dump()  # one trained from a public PRM records its family
        folder = find_prm(source.model, ScorerConfig(**settings), source.revision)
        if not is_local(source.model):
            self._revision = folder.name
        scorer = Scorer.load(folder, **settings)
        if source.version not in (None, scorer.model_version):
            raise InputError(f"{source.model} has changed since it went into service. Restore it.")
        try_out(scorer, trial_entries(scorer))
        scorers = [scorer, *(scorer.twin() for _ in self._lanes[1:])]
        for lane, own in zip(self._lanes, scorers, strict=True):
            lane.heartbeat.watch(own.model)
        return scorers


def _import_model_code() -> None:
    """Without collections, which slow the start; and frozen, so that later ones hold up no request."""
    gc.disable()
    try:
        import_module("prm.scorers.local")
    finally:
        gc.freeze()
        gc.enable()


def _release_memory() -> None:
    from prm.model.loading import release_gpu_memory

    gc.collect()
    release_gpu_memory()


def _rank() -> int:
    rank = serve.get_replica_context().rank
    return int(rank.rank) if rank else 0


def _share_of_cores(replicas: int) -> int:
    """Ray would give each replica one thread, however many cores are idle."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // replicas)
