"""Data to train a critic on: a teacher's critiques of labelled traces, where they agree with the labels."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from prm.answers.finding import marks_answer
from prm.errors import InputError, PRMError
from prm.io.rows import Data
from prm.job import JobSettings
from prm.labelling.reviewer import possible_errors
from prm.records import BY_TEACHER, Problem, Trace, digest
from prm.results import Output, Result
from prm.runtime.journal import check_output, discard, open_journal
from prm.runtime.progress import progress
from prm.runtime.resuming import scratch
from prm.scorers.critic.layouts import Case, Review, first_error_prompt
from prm.scorers.critic.scorer import Critic
from prm.scoring import Failed, chunked
from prm.settings import CRITIC_PREFIX, derive_seed

log = logging.getLogger(__name__)

# With many more, a teacher that guesses would agree by luck.
ATTEMPTS = 2
_AT_ONCE = 128  # traces


class CritiqueSummary(Result):
    traces: int
    unlabelled: int  # traces whose labels do not say whether a step is wrong; the teacher never sees them
    flawed: int  # kept
    clean: int
    replies: dict[str, int]  # of all the teacher's critiques: agreed, disagreed and unreadable
    generated_tokens: int
    skipped_rows: int


def critique(
    model: str | os.PathLike[str] | Critic,
    data: Data,
    *,
    attempts: int = ATTEMPTS,
    out: str | Path | None = None,
    config: JobSettings | None = None,
    **settings: Any,
) -> Output[Problem, CritiqueSummary]:
    """For each labelled trace, the teacher `model`'s first critique that finds the labels' first error.

    The teacher never sees the labels. `prm_train.sft` trains on the result. With `out`, the same call goes on
    after a stop.
    """
    config = JobSettings.of(config, settings, "scorer")
    if attempts < 1:
        raise InputError(f"`attempts=` is {attempts}, and must be 1 or more.")
    if out:
        check_output(Path(out))
    reader = config.reader(data)
    total = sum(1 for _ in reader.traces())  # a wrong row is refused before anything is paid for
    reader = config.reader(data)
    with ExitStack() as stack:
        teacher = model if isinstance(model, Critic) else stack.enter_context(Critic(model, config.scorer))
        decides = {"data": digest(config.reader(data).traces()), "teacher": teacher.model_version}
        path = Path(out or stack.enter_context(scratch(None)) / "critiques.jsonl")
        with (
            open_journal(path, decides | {"attempts": attempts, "seed": config.seed}, keep=False) as journal,
            progress("Critique", total) as bar,
        ):
            counts = Counter[str](journal.summary)
            bar.advance(counts["traces"])
            chunks = enumerate(chunked(reader.traces(), _AT_ONCE))
            for number, traces in islice(chunks, journal.finished, None):
                rows = _agreeing(teacher, traces, attempts, derive_seed(config.seed, "critique"), counts)
                journal.add({number: [row.line(exclude_none=True) for row in rows]}, dict(counts))
                bar.advance(len(traces))
        replies = {fate: counts[fate] for fate in ("agreed", "disagreed", "unreadable")}
        if not counts["agreed"]:
            discard(path)
            raise PRMError(
                f"No critique could be kept: {counts['disagreed']} disagreed with the labels, "
                f"{counts['unreadable']} could not be read, and {counts['unlabelled']} traces lack labels."
            )
        if not (counts["flawed"] and counts["clean"]):
            kind = "flawed" if counts["flawed"] else "clean"
            log.warning(
                "All the kept critiques are of %s traces, so they teach only half the task. Add traces of "
                "the other kind, or raise `attempts=`.",
                kind,
            )
        summary = CritiqueSummary(
            **{
                name: counts[name] for name in ("traces", "unlabelled", "flawed", "clean", "generated_tokens")
            },
            replies=replies,
            skipped_rows=reader.skipped,
        )
        return Output(Problem, summary, path, temporary=not out)


def _agreeing(
    teacher: Critic, traces: Sequence[Trace], attempts: int, seed: int, counts: Counter[str]
) -> list[Problem]:
    waiting = {
        number: _case(trace, seed)
        for number, trace in enumerate(traces)
        if False in trace.labels or trace.labels[-1:] == [True]
    }
    counts.update(traces=len(traces), unlabelled=len(traces) - len(waiting))
    kept = dict[int, Problem]()
    for attempt in range(attempts):
        reviews = teacher.sample(list(waiting.values()), derive_seed(seed, attempt))
        for number, (review, tokens) in zip(list(waiting), reviews, strict=True):
            counts["generated_tokens"] += tokens
            if isinstance(review, Failed):
                counts["unreadable"] += 1
            elif review.first_error not in possible_errors(traces[number]):
                counts["disagreed"] += 1
            else:
                counts.update(["agreed", "clean" if review.first_error is None else "flawed"])
                kept[number] = _example(teacher, traces[number], waiting.pop(number), review)
    return [kept[number] for number in sorted(kept)]


def _case(trace: Trace, seed: int) -> Case:
    """A critic is asked about both prefixes and finished responses, so it is taught with both questions."""
    finished = marks_answer(trace.steps[-1]) and derive_seed(seed, trace.essence()) % 2 == 0
    return Case(trace.prompt, trace.segments, finished)


def _example(teacher: Critic, trace: Trace, case: Case, review: Review) -> Problem:
    """In ProcessBench's layout whatever the teacher's is, so that the student needs no setting."""
    text = review.critique
    if teacher.layout != "processbench":
        index = -1 if review.first_error is None else review.first_error
        text = f"{text.rstrip()}\n\nCounting from 0, the earliest error is in paragraph \\boxed{{{index}}}."
    return Problem(
        prompt=first_error_prompt(case),
        solution=text,
        labelled_by=BY_TEACHER + teacher.info().name.removeprefix(CRITIC_PREFIX),
        # Another column might be taken for the prompt or the reply.
        columns={name: value for name, value in trace.columns.items() if name == "id"},
    )
