"""Training on a fixed data set: update, check, keep the best, and save what a rerun resumes from."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from prm.errors import Diverged, PRMError
from prm.io.files import writing
from prm.model.shards import Whole
from prm.runtime.progress import progress
from prm_train.config import FitConfig
from prm_train.data.batches import batches
from prm_train.data.store import Store
from prm_train.engine.engine import Engine
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.metrics import metrics_log, read_metrics
from prm_train.engine.ranks import highest, on_first_rank
from prm_train.engine.stopping import deferred_signals, stopped_by

if TYPE_CHECKING:
    from prm_train.engine.training import Training

Learner: TypeAlias = "Training[Any, Any]"

log = logging.getLogger(__name__)

# The loss on so many of the first examples is measured before training, and again at each check.
PROBE_EXAMPLES = 32
# A loss may be twice the first one and this much more. The held-out one gets room to overfit.
TRAINING_MARGIN, HELD_OUT_MARGIN = 1.0, 4.0


@dataclass(frozen=True)
class Check:
    """What a look at held-out data found."""

    wait: int  # updates until the next
    metrics: dict[str, float] = field(default_factory=dict)
    merit: float | None = None  # the weights with the most are kept; without any, the last are
    facts: dict[str, Any] = field(default_factory=dict)  # for the summary, if these weights are kept
    enough: bool = False


def fit(
    start: Callable[[], Learner], examples: Store[Any], facts: dict[str, Any], config: FitConfig, job: Job
) -> None:
    """Runs on every rank, and finishes the folder. `facts` about the data go into its summary."""
    folder = TrainingFolder(job.out)
    with advising(folder):
        learner, updates = start(), sum(1 for _ in batches(examples.index, config, job.seed))
        highest(0)  # a node may have had to download the weights
        with closing(Engine(learner.objective, config, updates)) as engine:
            late_signal = _train(learner, engine, examples, config, job)
    done = engine.updates_done
    on_first_rank(writing(folder.path)(lambda: folder.finish(facts | _summary(folder, examples, done))))
    if stop := highest(late_signal)[0]:  # too late for this training, but not for what follows it
        raise stopped_by(stop)


def _train(learner: Learner, engine: Engine[Any], examples: Store[Any], config: FitConfig, job: Job) -> int:
    """Returns the signal that came during the last update, or 0."""
    folder, updates = TrainingFolder(job.out), engine.updates
    next_check, first_loss = learner.first_check(updates), math.inf
    if saved := folder.latest("update"):
        engine.load_state(saved.path)
        next_check, first_loss = saved.note["next_check"], saved.note["first_loss"]
        log.warning("Resuming after update %d of %d.", saved.update, updates)
    saved_at, done = time.monotonic(), engine.updates_done
    metrics = metrics_log(job, done, folder.record) if engine.rank == 0 else nullcontext(lambda _: None)
    with metrics as record, examples.open() as take, progress(job.title, updates) as bar:
        bar.advance(done)
        probe = take(_probe(batches(examples.index, config, job.seed)))
        first_loss = first_loss if saved else engine.loss(probe)
        with deferred_signals() as received:
            for numbers in islice(batches(examples.index, config, job.seed), done, None):
                row, done = engine.update(take(numbers)), engine.updates_done
                check, harm = None, None
                if done in (next_check, updates):
                    harm = _harm(
                        "loss on its first examples", engine.loss(probe), first_loss, TRAINING_MARGIN
                    )
                    if harm and done == updates:
                        raise Diverged(harm)
                    check = _check(learner, engine)
                record({"update": done, **row, **(check.metrics if check else {})})
                bar.advance(note=f"loss {row['loss']:.3f}")
                if check:
                    next_check, last = done + check.wait, check.enough or done == updates
                    held_out = check.metrics.get("validation_loss", 0.0)
                    harm = harm or _harm("validation loss", held_out, first_loss, HELD_OUT_MARGIN)
                    if not harm:
                        _keep_if_best(learner, engine, folder, check, last)
                    elif last and not on_first_rank(partial(folder.latest, "best")):
                        raise Diverged(harm)
                    if last:
                        break
                late = time.monotonic() - saved_at > 60 * config.save_minutes
                stop, late_anywhere = highest(received[0] if received else 0, late)
                if stop or late_anywhere or done % (config.save_every or updates) == 0:
                    _save_state(engine, folder, {"next_check": next_check, "first_loss": first_loss})
                    saved_at = time.monotonic()
                if stop:
                    log.warning("Stopped after update %d. Run the same command again to resume.", done)
                    raise stopped_by(stop)
        bar.stop_early()
    return received[0] if received else 0


def _probe(updates: Iterator[list[int]]) -> list[int]:
    first = next(updates)
    return [*first, *islice(chain.from_iterable(updates), PROBE_EXAMPLES)][: max(len(first), PROBE_EXAMPLES)]


def _harm(name: str, loss: float, first: float, margin: float) -> str | None:
    """What shows that the weights are broken. A spike may pass, but a loss that is no number never does."""
    harm = f"Training has diverged: its {name} is {loss:.4g}, and it began at {first:.4g}. Try a lower lr."
    if not math.isfinite(loss):
        raise Diverged(harm)
    return harm if loss > 2 * first + margin else None


def _check(learner: Learner, engine: Engine[Any]) -> Check:
    check = learner.check(engine)
    return on_first_rank(lambda: check)  # ranks that sample may not find the very same


def _keep_if_best(
    learner: Learner, engine: Engine[Any], folder: TrainingFolder, check: Check, last: bool
) -> None:
    def better() -> bool:
        best = folder.latest("best")
        if best and best.update >= engine.updates_done:
            return False  # a resumed run has been here before
        if check.merit is None:
            return last
        return best is None or best.note["merit"] is None or check.merit > best.note["merit"]

    def save(whole: Whole) -> None:
        with writing(folder.path):
            learner.save(folder.draft, check, whole)
            folder.commit("best", engine.updates_done, {"merit": check.merit, "facts": check.facts})

    if on_first_rank(better):
        engine.write(save)


def _save_state(engine: Engine[Any], folder: TrainingFolder, note: dict[str, Any]) -> None:
    with writing(folder.path):
        engine.save_state(folder.draft)
    on_first_rank(writing(folder.path)(lambda: folder.commit("update", engine.updates_done, note)))


@contextmanager
def advising(folder: TrainingFolder) -> Iterator[None]:
    """Adds to an error what is safe on the disk."""
    try:
        yield
    except (PRMError, torch.OutOfMemoryError) as error:
        if not isinstance(error, PRMError):
            remedy = "Lower micro_batch_tokens, or set gradient_checkpointing, lora, zero or offload."
            error = PRMError(f"{str(error).partition('. ')[0]}. {remedy}")
        kept = []
        if saved := folder.latest("update"):
            with suppress(PRMError):  # its note may be the damage
                update = saved.note.get("update", saved.update)
                kept.append(f"the state after update {update}, which the same command resumes from")
        if best := folder.latest("best"):
            kept.append(f"the best model so far, in {best.path}")
        raise (type(error)(f"{error} Intact: {'; '.join(kept)}.") if kept else error) from None


def _summary(folder: TrainingFolder, examples: Store[Any], updates: int) -> dict[str, Any]:
    best = folder.latest("best")
    assert best
    rows = [(row["loss"], row["tokens"], row["computed_tokens"]) for row in read_metrics(folder.path)]
    losses, tokens, computed = zip(*rows, strict=True)
    return best.note["facts"] | {
        "examples": examples.index.examples,
        "updates": updates,
        "kept_update": best.update,
        "final_loss": fmean(losses[-max(1, updates // 10) :]),
        "tokens": sum(tokens),
        "computed_tokens": sum(computed),
    }
