"""From labelled traces to the segments that a probe must read, within a budget of tokens."""

import hashlib
import logging
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

from prm.errors import InputError, OneSided
from prm.io.spool import spooled
from prm.model.encoder import Encoder
from prm.records import Problem, Trace
from prm.tasks import ends_right
from prm.tasks.tricks import spoiled_twice
from prm.text.messages import problem_key
from prm_kernels import Segments, step_places
from prm_train.config import TrainConfig
from prm_train.data.steps import FEWEST_SOLUTIONS, NO_ERROR, StepEncoder, step_targets, steps_unless_wrong

log = logging.getLogger(__name__)

# The most right solutions that a threshold is carried to, in all and of one problem.
CARRIED, CARRIED_EACH = 100, 2


@dataclass(frozen=True)
class Case:
    """A trace, as far as it is needed."""

    segments: Segments
    targets: dict[int, float]  # by the place of a segment
    problem: str
    source: int = 0  # which of the files
    first_error: int | None = None  # NO_ERROR if there is none; None if it should not set the threshold
    end: float | None = None  # the target of the last segment, if that is the end

    @property
    def keys(self) -> list[bytes]:
        """For each segment, a hash of the tokens up to its end."""
        running, keys = hashlib.blake2b(digest_size=16), []
        for segment in self.segments:
            running.update(repr(tuple(segment)).encode())
            keys.append(running.digest())
        return keys


@dataclass
class Cases:
    """Only a trace's own labels count. A probe judges a step by itself, so later ones are no errors to it."""

    encoder: Encoder
    limit: int  # tokens of a trace
    config: TrainConfig
    split: str
    cases: list[Case] = field(default_factory=list)
    carried: list[Case] = field(default_factory=list)
    tokens: int = 0  # to compute
    _known: set[bytes] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.counts = StepEncoder(self.encoder, self.limit, self.config, self.split)

    def draw(self, sources: list[Iterable[Trace]]) -> None:
        """Whole problems, in a fixed random order. What one file leaves of its share goes to the next."""
        for number, traces in enumerate(sources):
            share = ((self.config.budget or math.inf) - self.tokens) / (len(sources) - number)
            with spooled(traces, lambda trace: problem_key(trace.posed)) as spool:
                limit, before = self.tokens + share, self.counts.traces
                for problem, group in groupby(spool, lambda trace: problem_key(trace.posed)):
                    if self.tokens >= limit:
                        taken = self.counts.traces - before
                        log.warning(
                            "train.budget allows only %d of a file's %d traces. Raise it to use more.",
                            taken,
                            spool.count,
                        )
                        break
                    self.cases += [
                        self._counted(case) for one in group for case in self._of(one, problem, number)
                    ]
        self.counts.require_usable()
        if len({case.problem for case in self.cases}) < 2:
            raise OneSided(
                "A probe needs traces of at least two problems, since it is checked on problems that it "
                "was not fitted to."
            )

    def carry(self, records: Iterable[Trace | Problem], source: str) -> None:
        """The right solutions of a file."""
        each: dict[str, int] = {}

        def cases() -> Iterator[Case]:
            for record in records:
                problem, steps = problem_key(record.prompt), steps_unless_wrong(record, self.counts.split)
                if steps and each.get(problem, 0) < CARRIED_EACH:
                    segments = self.encoder.encode(record.prompt, steps)
                    if sum(map(len, segments)) <= self.limit:
                        each[problem] = each.get(problem, 0) + 1
                        yield Case(segments, dict.fromkeys(step_places(segments), 1.0), problem)

        self.carried = list(map(self._counted, islice(cases(), CARRIED)))
        if len(self.carried) < FEWEST_SOLUTIONS:
            raise InputError(
                f"train.carry_to needs {FEWEST_SOLUTIONS} right solutions of at most {self.limit} tokens; "
                f"{source} has {len(self.carried)}."
            )

    def _of(self, trace: Trace, problem: str, source: int) -> Iterator[Case]:
        counts, segments = self.counts, self.encoder.encode(trace.prompt, trace.segments)
        counts.note(trace)
        places = step_places(segments)
        last = (
            trace.labels.index(False) if False in trace.labels and not self.config.after_error else math.inf
        )
        labels = [trace.correct] * len(places) if trace.has_only_outcome else trace.labels
        targets, whole = {}, True
        for step, target in enumerate(step_targets(trace, self.config.loss, after_error=True)):
            if (label := labels[step]) is None or target is None:
                continue
            if step > last:
                counts.after_error += 1
                continue
            counts.given[label] += 1
            if sum(map(len, segments[: places[step] + 1])) > self.limit:
                counts.truncated[label] += 1
                whole = False
            else:
                targets[places[step]] = target
        if not targets:
            return
        counts.labelled, counts.right = counts.labelled + len(targets), counts.right + sum(targets.values())
        # Rows of one step are the first steps of solutions, and would pass for whole ones.
        error = trace.first_error if whole and len(places) > 1 else "unknown"
        known = None if error == "unknown" else NO_ERROR if error is None else error
        yield Case(segments[: max(targets) + 1], targets, problem, source, known)
        if self.encoder.end and ends_right(trace) and False not in trace.labels:
            yield from self._endings(trace, problem)

    def _endings(self, trace: Trace, problem: str) -> Iterator[Case]:
        """A right trace's end, and those of two spoiled copies."""
        spoiled = spoiled_twice(trace, random.Random(self.counts.traces))
        for steps, target in ((trace.segments, 1.0), *((one.steps, 0.0) for one in spoiled)):
            segments = [*self.encoder.encode(trace.prompt, steps), self.encoder.end]
            if sum(map(len, segments)) <= self.limit:
                self.counts.right_ends += bool(target)
                yield Case(segments, {}, problem, end=target)
            elif target:
                return

    def _counted(self, case: Case) -> Case:
        for key, segment in zip(case.keys, case.segments, strict=True):
            self.tokens += len(segment) * (key not in self._known)
            self._known.add(key)
        return case
