"""One training from start to end: claim the folder, encode the data, and fit on every rank."""

import copy
import logging
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from torch import nn

from prm.errors import InputError
from prm.io.files import remove, writing
from prm.io.readers import Reader
from prm.model.folders import check_model_name, model_identity
from prm.model.shards import Whole
from prm.records import Digest, digest
from prm.runtime.resuming import require_outside
from prm_train.config import FitConfig
from prm_train.data.store import Store
from prm_train.engine.deepspeed_json import settled
from prm_train.engine.dry_run import dry_run, planned_dtype
from prm_train.engine.engine import Engine, as_begun
from prm_train.engine.fit import Check, fit
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import FitSummary, Job, TrainingPlan
from prm_train.engine.memory import Sizes
from prm_train.engine.ranks import count_ranks, highest, on_first_rank, run_on_ranks
from prm_train.objectives.base import Example, Objective

log = logging.getLogger(__name__)

EXAMPLES_FILE = "examples.arrow"
_SHARING_SECONDS = 60  # network file systems show a new file late


C = TypeVar("C", bound=FitConfig)
S = TypeVar("S", bound=FitSummary)


class Training(ABC, Generic[C, S]):
    """A subclass says how records become examples on the disk, and what learns from them.

    Each rank calls `start` on a copy of its own, which `fit` then trains.
    """

    summary: type[S]
    method: str  # for the model card
    kind: type[Example] = Example
    objective: Objective[Any]

    def __init__(self, model: str | Path, config: C) -> None:
        self.model, self.config = model, settled(config, count_ranks(config.nproc))

    @abstractmethod
    def encode(self, records: Iterable[Any], folder: Path) -> dict[str, Any]:
        """Write the examples, unless a run resumes. Returns notes, whose `facts` go into the summary."""

    def examples(self, folder: Path) -> Store[Any]:
        return Store(folder / EXAMPLES_FILE, self.kind)

    def settings(self) -> dict[str, Any]:
        """What decides the weights, beside the config, the model and the data."""
        return {}

    @abstractmethod
    def skeleton(self) -> nn.Module:
        """The model without values, marked as it will train."""

    def copies(self) -> dict[str, int]:
        """Of the model, beside the one that trains: `references` and `samplers`."""
        return {}

    @abstractmethod
    def start(self, notes: dict[str, Any], folder: Path, seed: int) -> None:
        """Load the model, and set `objective`."""

    def first_check(self, updates: int) -> int:
        return updates

    def check(self, engine: Engine[Any]) -> Check:
        """Look at held-out data. It is called on every rank."""
        return Check(wait=1)

    @abstractmethod
    def save(self, folder: Path, check: Check, whole: Whole) -> None:
        """It is called on rank 0."""

    def run(self, records: Iterable[Any], job: Job, reader: Reader, dry_run: bool) -> S | TrainingPlan:
        found = self.plan(records, job.seed) if dry_run else self.train(records, job)
        found.skipped_rows = reader.skipped
        return found

    def plan(self, records: Iterable[Any], seed: int) -> TrainingPlan:
        """What `train` would do, found without loading weights."""
        model = self.skeleton()
        with tempfile.TemporaryDirectory() as folder:
            facts, index = self.encode(records, Path(folder))["facts"], self.examples(Path(folder)).index
        dtype = planned_dtype(self.config, self.model)
        sizes = Sizes.of(model, dtype.itemsize, **self.copies())
        return TrainingPlan(**facts, **dry_run(sizes, dtype, index, self.config, seed))

    def train(self, records: Iterable[Any], job: Job) -> S:
        """Train, or go on training, into `job.out`. `records` is read once."""
        job = replace(job, out=job.out.absolute())
        folder, ranks = TrainingFolder(job.out), count_ranks(self.config.nproc)
        with ExitStack() as stack:
            if notes := on_first_rank(writing(job.out)(lambda: self._begin(records, job, ranks, stack))):
                require_shared((examples := self.examples(folder.data)).path, job.out)
                start = partial(self._started, notes, folder, job.seed)
                run_on_ranks(
                    partial(fit, start, examples, notes["facts"], self.config, job), self.config.nproc
                )
            return self.summary(**on_first_rank(lambda: self.described(job)), path=job.out)

    def described(self, job: Job) -> dict[str, Any]:
        """The summary of a finished training, which goes into its model card too."""
        summary = dict(TrainingFolder(job.out).record["summary"])
        job.describe(
            job.out, self.method + ", with LoRA" * bool(self.config.lora), self.model, figures=summary
        )
        return summary

    def _started(self, notes: dict[str, Any], folder: TrainingFolder, seed: int) -> Self:
        learner = copy.copy(self)  # so that the weights go when `fit` ends
        learner.config = as_begun(self.config, folder)
        learner.start(notes, folder.data, seed)
        return learner

    def _begin(self, records: Iterable[Any], job: Job, ranks: int, stack: ExitStack) -> dict[str, Any] | None:
        """Claims the folder, and gives the notes of its encoded data; None if the training has finished."""
        check_model_name(self.model)
        require_outside(job.out, self.model, self.config.deepspeed, getattr(self.config, "carry_to", None))
        stack.enter_context((folder := TrainingFolder(job.out)).open())
        settings, notes = _settings(self.model, self.config, job.seed, ranks) | self.settings(), None
        if not job.overwrite:
            folder.require_same(settings)
            notes = folder.encoded()
        if notes is not None or (not job.overwrite and "summary" in folder.record):
            settings["data"] = digest(records)
        else:
            remove(folder.data)
            folder.data.mkdir(parents=True)
            notes = self.encode((read := Digest()).passing(records), folder.data)
            settings["data"] = str(read)
            folder.keep_encoded(notes, settings)
        folder.begin(settings, job)
        if folder.already_finished():
            log.warning("%s already holds this training, so there is nothing to do.", job.out)
            return None
        return notes


def _settings(model: str | Path, config: FitConfig, seed: int, ranks: int) -> dict[str, Any]:
    """All that decides the weights, but for the data."""
    return config.but(model=None).fingerprint() | {
        "model": model_identity(model),
        "kind": "training",
        "batch_size": config.most_traces,
        "seed": seed,
        "ranks": ranks if config.zero else None,  # ZeRO saves its state in one part for each
    }


def require_shared(path: Path, out: Path) -> None:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    if highest(not path.exists())[0]:
        raise InputError(f"Not every node sees {out}. Put `out=` on a file system that they share.")
