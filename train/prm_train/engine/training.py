"""One training from start to end: claim the folder, encode the data, and fit on every rank."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import remove, writing
from prm.model.folders import check_model_name, is_local, model_identity
from prm.records import Digest, digest
from prm_train.config import FitConfig
from prm_train.data.store import Store
from prm_train.engine.fit import Learner, fit
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.ranks import count_ranks, highest, on_first_rank, run_on_ranks

log = logging.getLogger(__name__)

_SHARING_SECONDS = 60  # network file systems show a new file late


@dataclass(frozen=True)
class Course:
    """Encoded data, and how a rank makes the model that learns from it."""

    examples: Store[Any]
    facts: dict[str, Any]
    start: Callable[[], Learner]


@dataclass(frozen=True)
class TrainingData:
    """Records, and the two steps to a `Course`. A resumed run takes only the second."""

    records: Iterable[Any]  # read once
    encode: Callable[[Iterable[Any], Path], dict[str, Any]]  # into a folder; returns notes in JSON
    open: Callable[[dict[str, Any], Path], Course]  # from those notes and that folder
    settings: dict[str, Any] = field(default_factory=dict)  # that decide the weights, beside the config's


def run_course(model: str | Path, data: TrainingData, config: FitConfig, job: Job) -> dict[str, Any]:
    """Train, or go on training, and return the summary."""
    job = replace(job, out=job.out.absolute())
    folder, ranks = TrainingFolder(job.out), count_ranks(config.nproc)

    def begin() -> Course | None:
        check_model_name(model)
        if is_local(model) and Path(model).resolve().is_relative_to(job.out.resolve()):
            raise InputError(f"{model} is in the output folder. Use another --out.")
        stack.enter_context(folder.open())
        settings, notes = _settings(model, config, job.seed, ranks) | data.settings, None
        if not job.overwrite:
            folder.require_same(settings)
            notes = folder.encoded()
        if notes is not None or (not job.overwrite and "summary" in folder.record):
            settings["data"] = digest(data.records)
        else:
            remove(folder.data)
            folder.data.mkdir(parents=True)
            notes = data.encode((read := Digest()).passing(data.records), folder.data)
            settings["data"] = str(read)
            folder.keep_encoded(notes, settings)
        folder.begin(settings, job)
        if folder.already_finished():
            log.warning("%s already holds this training.", job.out)
            return None
        assert notes is not None
        return data.open(notes, folder.data)

    with ExitStack() as stack:
        if course := on_first_rank(writing(job.out)(begin)):
            _require_shared(course.examples.path, job.out)
            run_on_ranks(partial(fit, course.start, course.examples, course.facts, config, job), config.nproc)
        return on_first_rank(lambda: dict(folder.record["summary"]))


def _settings(model: str | Path, config: FitConfig, seed: int, ranks: int) -> dict[str, Any]:
    """All that decides the weights, but for the data."""
    return config.model_copy(update={"model": None}).fingerprint() | {
        "model": model_identity(model),
        "kind": "training",
        "batch_size": config.most_traces,
        "seed": seed,
        "ranks": ranks if config.zero else None,  # ZeRO saves its state in one part for each
    }


def _require_shared(path: Path, out: Path) -> None:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    if highest(not path.exists())[0]:
        raise InputError(f"Not every node sees {out}. Put --out on a file system that they share.")
