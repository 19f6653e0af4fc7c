"""A labelling run: every problem into a file, within a budget; or a pilot that projects its cost."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev

from pydantic import BaseModel

from prm.errors import PRMError
from prm.labelling.labeller import Labelled, NumberedProblem
from prm.labelling.summary import LabelSummary
from prm.labelling.tasks import Tasks
from prm.labelling.workers import LabelSetup, Workers, open_workers
from prm.records import Problem, Solution, Trace
from prm.runtime.journal import check_output, discard, open_journal
from prm.runtime.progress import progress

log = logging.getLogger(__name__)

CUT_OFF_WARNING = 0.25
EARLY_PROBLEMS = 16


class RunSummary(LabelSummary):
    remaining_problems: int  # above 0 if the budget stopped the run


class Projection(BaseModel):
    problems: int
    projected_tokens: int
    projected_tokens_interval: tuple[int, int]  # 95%
    projected_traces: int
    projected_hours: float
    pilot_seconds: float
    pilot: LabelSummary


def label_to_file(
    records: Iterable[Problem | Solution], setup: LabelSetup, out: Path, overwrite: bool = False
) -> RunSummary:
    """Goes on where an earlier run into `out` stopped. `overwrite` replaces one with other settings."""
    check_output(out)
    with (
        closing(Tasks(records, setup.verifier)) as tasks,
        open_journal(out, setup.fingerprint() | {"input": tasks.digest}, overwrite=overwrite) as journal,
    ):
        total, budget = min(len(tasks), setup.label.problems or len(tasks)), setup.label.budget or math.inf
        numbers = journal.unfinished(total)
        first, done = next(numbers, None), LabelSummary.model_validate(journal.summary)
        if first is not None and done.generated_tokens < budget:
            with open_workers(setup) as workers, progress("Label", total) as bar:
                bar.advance(done.problems)
                work = _results(
                    workers, tasks.__getitem__, chain([first], numbers), setup.chunk, budget, done
                )
                for results in work:
                    done = sum((result.summary for result in results), done)
                    lines = {one.number: map(Trace.model_dump_json, one.traces) for one in results}
                    journal.add(lines, done.model_dump())
                    if 0 <= done.problems - EARLY_PROBLEMS < len(results) < total - EARLY_PROBLEMS:
                        _warn(done)  # while it is still cheap to start again
                    bar.advance(len(results), f"{done.traces} traces")
        remaining = sum(1 for _ in journal.unfinished(total))
        summary = RunSummary(**dict(done), remaining_problems=remaining)
        if not (summary.traces or remaining):
            discard(out)
            counts = ", ".join(f"{count} {name}" for name, count in summary.samples.items())
            reviewed = "".join(
                f" Reviewer {name}: {count}." for name, count in summary.reviewer.items() if count
            )
            raise PRMError(
                f"No trace could be labelled; the samples were {counts}.{reviewed} Cut-off ones need a "
                "higher sampling.max_new_tokens, and label.skip_unsolved drops problems with no correct one."
            )
    _warn(summary)
    if remaining:
        log.warning("The budget is spent, with %d problems to go. Raise it and run again.", remaining)
    return summary


def project(records: Iterable[Problem | Solution], setup: LabelSetup) -> Projection:
    """Label a random few problems, and keep nothing."""
    with closing(Tasks(records, setup.verifier)) as tasks, open_workers(setup) as workers:
        total = min(len(tasks), setup.label.problems or len(tasks))
        drawn = [
            tasks[i] for i in random.Random(setup.seed).sample(range(total), min(total, setup.label.pilot))
        ]
        chunk = min(setup.chunk, math.ceil(len(drawn) / workers.slots))
        start, results = time.monotonic(), list[Labelled]()
        with progress("Pilot", len(drawn)) as bar:
            for finished in _results(
                workers, drawn.__getitem__, iter(range(len(drawn))), chunk, math.inf, LabelSummary()
            ):
                results += finished
                bar.advance(len(finished))
        seconds = time.monotonic() - start
    pilot = sum((result.summary for result in results), LabelSummary())
    _warn(pilot)
    tokens, scale = [result.summary.generated_tokens for result in results], total / len(results)
    spread = stdev(tokens) * math.sqrt((1 - 1 / scale) / len(tokens)) if len(tokens) > 1 else 0
    low, high = (max(0, round(total * (fmean(tokens) + sign * 2 * spread))) for sign in (-1, 1))
    return Projection(
        problems=total,
        projected_tokens=round(scale * pilot.generated_tokens),
        projected_tokens_interval=(low, high),
        projected_traces=round(scale * pilot.traces),
        projected_hours=scale * seconds / 3600,
        pilot_seconds=seconds,
        pilot=pilot,
    )


def _results(
    workers: Workers,
    task: Callable[[int], NumberedProblem],
    numbers: Iterator[int],
    size: int,
    budget: float,
    before: LabelSummary,
) -> Iterator[list[Labelled]]:
    """Chunks as they finish. A chunk is the same problems in every run, unless the budget shortens it."""
    spent, done = before.generated_tokens, before.problems
    running: dict[Future[list[Labelled]], int] = {}
    number = next(numbers, None)
    while True:
        while number is not None and len(running) < workers.slots:
            room = _affordable(budget - spent, spent, done) - sum(running.values())
            chunk, stop = list[NumberedProblem](), (number // size + 1) * size
            while number is not None and number < stop and len(chunk) < room:
                chunk.append(task(number))
                number = next(numbers, None)
            if not chunk:
                break
            running[workers.submit(chunk)] = len(chunk)
        if not running:
            return
        while not (finished := wait(running, 1, FIRST_COMPLETED).done):
            workers.require_alive()
        results = [result for future in finished if not future.exception() for result in future.result()]
        spent, done = spent + sum(r.summary.generated_tokens for r in results), done + len(results)
        yield results
        for future in finished:
            del running[future]
            future.result()  # raises, now that the others are safe


def _affordable(left: float, spent: int, done: int) -> float:
    """How many problems may be under way. The mean cost is trusted only as far as it has been seen."""
    if left <= 0 or left == math.inf:
        return max(0, left)
    return max(1, min(2 * done, left * done // (2 * spent + 1)))


def _warn(summary: LabelSummary) -> None:
    for name, counts in (("samples", summary.samples), ("rollouts", summary.rollouts)):
        if counts["cut_off"] > CUT_OFF_WARNING * (total := sum(counts.values())):
            log.warning(
                "%d of %d %s were cut off. Raise sampling.max_new_tokens.", counts["cut_off"], total, name
            )
