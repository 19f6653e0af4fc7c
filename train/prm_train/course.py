"""One training from start to end: claim the folder, encode the data, and fit on every rank."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from prm.data.files import writing
from prm.errors import InputError
from prm.model.folders import check_model_name, content_hash, is_local
from prm_train.config import FitConfig
from prm_train.fit import Learner, fit
from prm_train.folder import TrainingFolder
from prm_train.job import Job
from prm_train.ranks import count_ranks, highest, on_first_rank, run_on_ranks
from prm_train.store import Store

log = logging.getLogger(__name__)

# These may change between the parts of one run. What the last three name counts by its content.
PACE = {
    "micro_batch_tokens",
    "gradient_checkpointing",
    "nproc",
    "save_minutes",
    "save_every",
    "max_truncated",
}
_NAMES = {"model", "deepspeed", "carry_to"}
_SHARING_SECONDS = 60  # network file systems show a new file late


@dataclass(frozen=True)
class Course:
    """Encoded data, and how a rank makes the model that learns from it."""

    examples: Store[Any]
    digest: str  # of all the data, held out or not
    facts: dict[str, Any]
    start: Callable[[], Learner]
    settings: dict[str, Any] = field(default_factory=dict)  # that decide the weights, beside the config's


def run_course(
    model: str | Path, prepare: Callable[[Path], Course], config: FitConfig, job: Job
) -> dict[str, Any]:
    """Train, or go on training, and return the summary. `prepare` encodes the data into a folder."""
    job = replace(job, out=job.out.absolute())
    folder, ranks = TrainingFolder(job.out), count_ranks(config.nproc)

    def begin() -> Course | None:
        check_model_name(model)
        if is_local(model) and Path(model).resolve().is_relative_to(job.out.resolve()):
            raise InputError(f"{model} is in the output folder. Use another --out.")
        stack.enter_context(folder.open())
        settings = _settings(model, config, job.seed, ranks)
        if not job.overwrite:
            folder.require_same(settings)
        course = prepare(folder.data)
        settings |= course.settings | {"data": course.digest}
        if not job.overwrite:
            folder.require_same(settings)
        folder.begin(settings, again=job.overwrite and not job.keep_finished)
        if summary := folder.record.get("summary"):
            log.warning("%s already holds this training.", job.out)
            folder.finish(summary)
            return None
        return course

    with ExitStack() as stack:
        if course := on_first_rank(writing(job.out)(begin)):
            _require_shared(course.examples.path, job.out)
            run_on_ranks(partial(fit, course.start, course.examples, course.facts, config, job), config.nproc)
        return on_first_rank(lambda: dict(folder.record["summary"]))


def _settings(model: str | Path, config: FitConfig, seed: int, ranks: int) -> dict[str, Any]:
    """All that decides the weights, but for the data."""
    return config.model_dump(mode="json", exclude=PACE | _NAMES) | {
        "model": content_hash(Path(model)) if is_local(model) else str(model),
        "kind": "training",
        "deepspeed": file_digest(config.deepspeed),
        "batch_size": config.most_traces,
        "seed": seed,
        "ranks": ranks if config.zero else None,  # ZeRO saves its state in one part for each
    }


def file_digest(name: str | None) -> str | None:
    return name and hashlib.sha256(Path(name).read_bytes()).hexdigest()[:16]


def _require_shared(path: Path, out: Path) -> None:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    if highest(not path.exists())[0]:
        raise InputError(f"Not every node sees {out}. Put --out on a file system that they share.")
