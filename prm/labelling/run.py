"""A labelling run: every problem into a file, within a budget; or a pilot that projects its cost."""

import hashlib
import logging
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, count
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from prm.errors import InputError, PRMError
from prm.io.formats import fields
from prm.io.rows import Data
from prm.io.spool import Spool, spooled
from prm.labelling.config import LabelSettings
from prm.labelling.labeller import Labelled, NumberedProblem
from prm.labelling.setup import LabelSetup, Workers
from prm.labelling.summary import LabelSummary
from prm.labelling.workers import open_workers
from prm.records import Problem, Trace, json_line
from prm.results import Output, Result
from prm.runtime.journal import Overwrite, check_output, discard, open_journal
from prm.runtime.progress import progress
from prm.runtime.resuming import scratch
from prm.settings import derive_seed, is_url
from prm.tasks.verifier import Verifier, VerifierConfig

log = logging.getLogger(__name__)

CUT_OFF_WARNING = 0.25
EARLY_PROBLEMS = 16


class RunSummary(LabelSummary):
    remaining_problems: int  # above 0 if the budget stopped the run
    skipped_rows: int = 0


class Projection(Result):
    """What a dry run expects the whole to cost."""

    problems: int
    projected_tokens: int
    projected_tokens_interval: tuple[int, int]  # 95%
    projected_traces: int
    projected_hours: float
    pilot_seconds: float
    pilot: LabelSummary
    skipped_rows: int = 0


def label(
    problems: Data | None = None,
    *,
    traces: Data | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    config: LabelSettings | None = None,
    **settings: Any,
) -> Output[Trace, RunSummary] | Projection:
    """Label steps with rollouts of a `policy`: in its own samples for `problems`, or in given `traces`.

    The same call goes on where an earlier one stopped. `overwrite` replaces one that had other settings.
    """
    config = LabelSettings.of(config, settings, "label", "sampling")
    if (problems is None) == (traces is None):
        raise InputError(
            "Give either `problems`, to sample new solutions and label them, or `traces`, to label your own."
        )
    reader = config.reader(traces if problems is None else problems)  # type: ignore[arg-type]
    records: Iterator[Problem | Trace] = (
        reader.answered() if problems is None else config.for_training(reader.problems())
    )
    first = next(records)
    sampling = config.sampling_for(first.problem)
    setup = LabelSetup(
        config.require_policy(),
        sampling,
        config.label,
        config.verification,
        derive_seed(config.seed, "label"),
    )
    if out and not dry_run:
        check_output(Path(out))
    with ExitStack() as stack:
        groups, contents = stack.enter_context(_checked(chain([first], records), setup.verifier))
        if dry_run:
            return _project(groups, setup).model_copy(update={"skipped_rows": reader.skipped})
        contents |= setup.fingerprint()
        resumes = setup.verifier.is_known and not is_url(setup.policy)
        path = Path(out or stack.enter_context(scratch(contents if resumes else None)) / "labels.jsonl")
        # An object may have changed in ways that its fingerprint does not show.
        anew: Overwrite = "always" if overwrite and not isinstance(setup.verifier.task, str) else overwrite
        summary = _label(groups, setup, path, contents, anew)
        return Output(
            Trace, summary.model_copy(update={"skipped_rows": reader.skipped}), path, temporary=not out
        )


@contextmanager
def _checked(records: Iterable[Any], config: VerifierConfig) -> Iterator[tuple[Spool[Any], dict[str, Any]]]:
    """The input on disk, with given traces gathered by their problem; and its digests.

    A journal of the first release has only the first of them.
    """
    verifier, essence, numbers = Verifier(config), hashlib.sha256(), count()

    def key(record: Problem | Trace) -> str:
        verifier.check(problem := record.problem)
        posed = problem.model_dump_json(include={"prompt", "answer", "harmful"}, exclude_none=True)
        given = None
        if isinstance(record, Trace):
            given = record.model_copy(update=dict.fromkeys(["answer", "harmful", "correct"])).essence()
        essence.update(f"{posed}{given}".encode())
        # The user's task may judge by any column, so rollouts are shared only where all but the id agree.
        seen = {
            name: value for name, value in record.columns.items() if config.is_own and name not in fields.ID
        }
        return posed + json_line(seen) if given else str(next(numbers))

    with spooled(records, key) as groups:
        yield groups, {"input": essence.hexdigest()[:16], "columns": groups.digest}


def _numbered(groups: Spool[Any], number: int) -> NumberedProblem:
    first, *_ = group = groups[number]
    if isinstance(first, Problem):
        return NumberedProblem(number, first)
    shared = {
        name: value for name, value in first.columns.items() if all(one.get(name) == value for one in group)
    }
    return NumberedProblem(number, first.problem.model_copy(update={"columns": shared}), group)


def _label(
    groups: Spool[Any], setup: LabelSetup, out: Path, contents: dict[str, Any], overwrite: Overwrite
) -> RunSummary:
    with open_journal(out, contents, overwrite=overwrite) as journal:
        total, budget = min(len(groups), setup.label.problems or len(groups)), setup.label.budget or math.inf
        numbers = journal.unfinished(total)
        first, done = next(numbers, None), LabelSummary.model_validate(journal.summary)
        if first is not None and done.generated_tokens < budget:
            with open_workers(setup) as workers, progress("Label", total) as bar:
                bar.advance(done.problems)
                work = _results(
                    workers, partial(_numbered, groups), chain([first], numbers), setup.chunk, budget, done
                )
                for results in work:
                    done = sum((result.summary for result in results), done)
                    lines = {one.number: map(Trace.line, one.traces) for one in results}
                    journal.add(lines, done.model_dump())
                    if 0 <= done.problems - EARLY_PROBLEMS < len(results) < total - EARLY_PROBLEMS:
                        _warn(done, setup)  # while it is still cheap to start again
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
                f"No trace could be labelled; the samples were {counts}.{reviewed} If samples were cut off, "
                "raise sampling.max_new_tokens. If label.skip_unsolved is set, it drops every problem with "
                "no correct sample."
            )
    _warn(summary, setup)
    if remaining:
        log.warning(
            "The budget is spent, with %d problems to go. Raise label.budget, and run the command again to "
            "resume.",
            remaining,
        )
    return summary


def _project(groups: Spool[Any], setup: LabelSetup) -> Projection:
    """Label a random few problems, and keep nothing."""
    with open_workers(setup) as workers:
        total = min(len(groups), setup.label.problems or len(groups))
        drawn = [
            _numbered(groups, i)
            for i in random.Random(setup.seed).sample(range(total), min(total, setup.label.pilot))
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
    _warn(pilot, setup)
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
    numbered: Callable[[int], NumberedProblem],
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
                chunk.append(numbered(number))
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


def _warn(summary: LabelSummary, setup: LabelSetup) -> None:
    for name, counts in (("samples", summary.samples), ("rollouts", summary.rollouts)):
        if counts["cut_off"] > CUT_OFF_WARNING * (total := sum(counts.values())):
            log.warning(
                "%d of %d %s were cut off. Raise sampling.max_new_tokens.", counts["cut_off"], total, name
            )
        if setup.verifier.is_environment and (late := counts["undecided"]) > CUT_OFF_WARNING * total:
            log.warning(
                "%d of %d %s ran out of turns, and count as failed. Raise sampling.max_turns.",
                late,
                total,
                name,
            )
