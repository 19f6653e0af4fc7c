"""Training on a fixed data set."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from prm.progress import progress
from prm_train.config import FitConfig
from prm_train.engine import Engine
from prm_train.metrics import metrics_log
from prm_train.objectives.base import E, Objective


@dataclass(frozen=True)
class Job:
    """What one piece of training is called, where it goes, and its seed."""

    title: str
    out: Path
    seed: int = 0
    wandb_project: str | None = None


class FitSummary(BaseModel):
    examples: int
    updates: int
    final_loss: float  # the mean of the last tenth of the updates
    tokens: int
    computed_tokens: int


def fit(
    objective: Objective[E],
    examples: Sequence[E],
    config: FitConfig,
    job: Job,
    save: Callable[[], None],
    good_enough: Callable[[Engine[E]], bool] | None = None,
) -> FitSummary:
    """Runs on every rank. Rank 0 calls `save` at the end, with the weights whole."""
    epoch = math.ceil(len(examples) / config.batch_size)
    updates = min(filter(None, [config.max_steps, (config.epochs or 0) * epoch]), default=epoch)
    engine = Engine(objective, config, updates)
    history = []
    logger = metrics_log(job.out, job.title, job.wandb_project) if engine.rank == 0 else nullcontext(None)
    with closing(engine), logger as log, progress(job.title, updates) as bar:
        for batch in islice(batches(examples, config.batch_size, job.seed), updates):
            history.append(engine.update(batch))
            if log:
                log({"update": len(history), **history[-1]})
            bar.advance(note=f"loss {history[-1]['loss']:.3f}")
            if good_enough and good_enough(engine):
                bar.stop_early()
                break
        with engine.whole_weights():
            if engine.rank == 0:
                save()
    return FitSummary(
        examples=len(examples),
        updates=len(history),
        final_loss=fmean(row["loss"] for row in history[-max(1, len(history) // 10) :]),
        tokens=int(sum(row["tokens"] for row in history)),
        computed_tokens=int(sum(row["computed_tokens"] for row in history)),
    )


def batches(examples: Sequence[E], size: int, seed: int) -> Iterator[list[E]]:
    """Shuffled epochs without end. A problem's examples stay together, so that they share their prefixes."""
    by_prompt: dict[tuple[int, ...], list[E]] = {}
    for example in examples:
        by_prompt.setdefault(tuple(example.segments[0]), []).append(example)
    groups, rng = list(by_prompt.values()), random.Random(seed)
    while True:
        rng.shuffle(groups)
        epoch = [example for group in groups for example in group]
        yield from (epoch[start : start + size] for start in range(0, len(epoch), size))
