"""Training a PRM on labelled traces."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.readers import Reader
from prm.io.rows import Data
from prm.records import Trace
from prm.text.steps import split_name
from prm_train.config import TrainConfig
from prm_train.engine.job import TrainingPlan
from prm_train.models.reward_model import head_kind
from prm_train.on_outcomes import ImplicitTraining
from prm_train.on_steps import PRMTraining, TrainSummary
from prm_train.probing.run import ProbePlan
from prm_train.settings import TrainingSettings


def train_prm(
    data: Data,
    *,
    model: str | os.PathLike[str] | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    config: TrainingSettings | None = None,
    **settings: Any,
) -> TrainSummary | TrainingPlan | ProbePlan:
    """Train a PRM on labelled traces, from a language model or a PRM. The same call resumes it.

    `data` may also be a list of files.
    """
    config = TrainingSettings.of(config, settings, "train")
    several = isinstance(data, list) and data and all(isinstance(one, str | os.PathLike) for one in data)
    files: list[Data] = list(data) if several else [data]  # type: ignore[arg-type]
    model, readers = (
        config.start_model(model, "train.model", config.train.model),
        list(map(config.reader, files)),
    )
    names = {f"data {number}" if number > 1 else "data": one for number, one in enumerate(files, 1)}
    job = config.job("Train PRM", out, overwrite, dry_run, model=model, **names)
    training = prm_training(model, config.train, split_name(config.own_split or "auto"))
    outcomes = training.config.on_outcomes
    sources = [
        _with_outcomes(reader, config) if outcomes else reader.traces(or_runs=True) for reader in readers
    ]
    found = training.plan_on(sources, job.seed) if dry_run else training.train_on(sources, job)
    found.skipped_rows = sum(reader.skipped for reader in readers)
    return found


def _with_outcomes(reader: Reader, config: TrainingSettings) -> Iterator[Trace]:
    """A loss on outcomes needs no step labels, so solutions marked `correct` will do."""
    for one in reader.records():
        if not isinstance(one, Trace) or (not one.labels and one.correct is None):
            raise InputError(
                f"A row of {reader.source} has neither step `labels` nor `correct`. To label problems or "
                "solutions, use `prm label`."
            )
        if steps := (one := one if one.segments else one.cut(config.sampling_for(one.problem).split)).steps:
            yield one.model_copy(update={"labels": one.labels or [None] * len(steps)})


def prm_training(model: str | Path, config: TrainConfig, split: str = "auto") -> PRMTraining:
    """The kind that suits the head. `split` is the rule that cut the traces' steps, if they do not say."""
    return (ImplicitTraining if head_kind(model, config) == "implicit" else PRMTraining)(model, config, split)
