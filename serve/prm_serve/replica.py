"""A copy of the model. It batches what the gateway sends, and never computes on its event loop."""

import asyncio
import gc
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from prm.errors import InputError, PRMError
from prm.model.config import ImportConfig, ScorerConfig
from prm.model.families import find_prm
from prm.model.folders import is_local, read_spec
from prm.scoring import Aggregate, Failed, Item, ModelInfo
from prm_serve.batching import ADMITTED_BATCHES, BatchReport, Outcomes, Work, as_work, score_together
from prm_serve.config import AppConfig
from prm_serve.pointer import Pointer, Source
from prm_serve.pulse import Pulse
from prm_serve.tagged import Tagged

if TYPE_CHECKING:
    from prm.model.scorer import Encoded, Scorer

_TRIAL = Item(prompt="1", steps=["1"])


@dataclass(frozen=True)
class Reply:
    outcomes: Outcomes
    replica: int
    batches: list[BatchReport]  # each is reported once, in any reply


class Replica:
    """Every call names its checkpoint, so no reply depends on when a swap reached this replica."""

    def __init__(self, pointer: Pointer, config: AppConfig) -> None:
        _import_model_code()
        import torch

        torch.set_num_threads(config.threads or _share_of_cores(config.max_replicas))
        self._config, self._pulse = config, Pulse()
        self._revision: str | None = None
        scorer = self._load(pointer.read())
        self._scorers, self._loading = {scorer.model_version: scorer}, asyncio.Lock()
        self._reports: list[BatchReport] = []
        self._trial: Future[None] | None = None
        # One thread each: neither a tokeniser nor a model may be used by two at once.
        self._encoding, self._inference = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._score_batch.set_max_batch_size(ADMITTED_BATCHES * config.micro_batch_tokens)
        self._score_batch.set_batch_wait_timeout_s(config.batch_wait_ms / 1000)

    async def score(self, source: Source, items: Sequence[Item | Tagged], aggregate: Aggregate) -> Reply:
        """A piece at a time, so that a large request holds up no small one and is never all in tokens."""
        scorer, outcomes = await self._scorer(source), Outcomes()
        entries = (item.encode(scorer) if isinstance(item, Tagged) else scorer.encode(item) for item in items)
        pieces = as_work(scorer, entries, aggregate)
        while len(outcomes) < len(items):
            work = await asyncio.wrap_future(self._encoding.submit(next, pieces))
            if isinstance(scored := await self._score_batch(work), Exception):
                await self._suspect(scorer)
                raise PRMError(f"Scoring failed: {scored}")
            outcomes += scored
        reports, self._reports = self._reports, []
        return Reply(outcomes, _rank(), reports)

    async def load(self, source: Source) -> tuple[Source, ModelInfo]:
        """Hold this checkpoint too. The source that is returned leads to the same weights at any time."""
        scorer = await self._scorer(source)
        if source.first:
            source = replace(source, revision=self._revision)
        name = Path(source.model).name if os.path.isabs(source.model) else source.model
        return replace(source, version=scorer.model_version), scorer.info().model_copy(update={"name": name})

    async def keep_only(self, version: str) -> None:
        if set(self._scorers) - {version}:
            self._scorers = {key: scorer for key, scorer in self._scorers.items() if key == version}
            await asyncio.to_thread(_release_memory)

    async def status(self) -> dict[str, Any]:
        return {
            "replica": _rank(),
            "model_versions": list(self._scorers),
            "cache_bytes": sum(scorer.cache.size for scorer in self._scorers.values()),
            "gpus": [str(gpu) for gpu in ray.get_gpu_ids()],
        }

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if (silence := self._pulse.silent_seconds) > self._config.stall_seconds:
            raise PRMError(f"The model has made no progress for {silence:.0f} seconds.")
        if self._trial and self._trial.done():
            self._trial.result()

    async def _suspect(self, scorer: "Scorer") -> None:
        """A GPU's error can outlast the request that met it, so try the model on something easy."""
        entry = await asyncio.wrap_future(self._encoding.submit(scorer.encode, _TRIAL))
        self._trial = self._inference.submit(self._pulse.run, _try_out, scorer, entry)

    @serve.batch(batch_size_fn=lambda batch: sum(work.size for work in batch))
    async def _score_batch(self, batch: list[Work]) -> list[Outcomes | Exception]:
        scoring = self._inference.submit(self._pulse.run, score_together, batch)
        replies, report = await asyncio.wrap_future(scoring)
        self._reports.append(report)
        return replies

    async def _scorer(self, source: Source) -> "Scorer":
        if source.version not in self._scorers:
            async with self._loading:
                if source.version is None and source.first and self._scorers:
                    return next(iter(self._scorers.values()))
                if source.version not in self._scorers:
                    scorer = await asyncio.to_thread(self._load, source)
                    return self._scorers.setdefault(scorer.model_version, scorer)
        return self._scorers[source.version]

    def _load(self, source: Source) -> "Scorer":
        from prm.model.scorer import Scorer

        settings = self._config.model_dump(include=set(ScorerConfig.model_fields))
        if not source.first and read_spec(Path(source.model)):
            settings |= ImportConfig().model_dump()  # one trained from a public PRM records its family
        folder = find_prm(source.model, ScorerConfig(**settings), source.revision)
        if not is_local(source.model):
            self._revision = folder.name
        scorer = Scorer.load(folder, **settings)
        if source.version not in (None, scorer.model_version):
            raise InputError(f"{source.model} has changed since it went into service. Restore it.")
        _try_out(scorer, scorer.encode(_TRIAL))
        self._pulse.watch(scorer.model)
        return scorer


def _try_out(scorer: "Scorer", entry: "Encoded | Failed") -> None:
    scorer.forget()
    ((result, _),) = scorer.score_encoded([entry], "min")
    if isinstance(result, Failed):
        raise InputError(f"The model cannot score: {result.error.message}")
    scorer.forget()


def _import_model_code() -> None:
    """Without collections, which slow the start; and frozen, so that later ones hold up no request."""
    gc.disable()
    try:
        import_module("prm.model.scorer")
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
