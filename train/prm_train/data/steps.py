"""From labelled traces to the examples that a PRM trains on."""

import logging
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from prm.errors import InputError, OneSided
from prm.io.readers import Reader
from prm.model.config import ModelSpec
from prm.model.encoder import Encoder
from prm.records import Problem, Segment, Trace, is_step
from prm.runtime.progress import progress
from prm.tasks import ends_right, task_of
from prm.tasks.tricks import spoiled_twice
from prm.text.messages import problem_key, prompt_text
from prm.text.steps import split_steps
from prm_kernels import Context, step_places
from prm_train.config import ClassWeights, Loss, TrainConfig, problem_keys
from prm_train.data.store import Store, problem_number
from prm_train.objectives.base import Example
from prm_train.objectives.pairs import Pair, pairs
from prm_train.objectives.steps import StepExample

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Trace | Problem)

FEWEST_SOLUTIONS = 10
MOST_SOURCES = 20  # of labels, for the summary
# A model may be named by its path, and the summary is published with the checkpoint.
_FOLDERS = re.compile(r"(?<!\S)[~.]*/(?:[^/;]*/)*")
# If more of another tool's steps than this have several lines, its steps are paragraphs.
PARAGRAPH_SHARE = 0.1
# In a stored example's `first_error`; None means that the labels do not tell.
NO_ERROR = -1


def step_targets(trace: Trace, loss: Loss, after_error: bool = False) -> list[float | None]:
    """What to train each step towards. Every step after the first error is wrong, unless the trace mends it.

    With `after_error`, the trace's own labels count there too.
    """
    labels, credited = trace.labels, loss == "soft" and trace.credit is not None
    if loss in ("outcome", "dpo"):
        told = False if False in labels else None if None in labels else True
        correct = told if trace.correct is None else trace.correct
        return [*[None] * (len(labels) - 1), None if correct is None else float(correct)]
    if trace.has_only_outcome:  # over many runs, a turn's mean target is the chance of success after it
        return [trace.credit if credited else float(bool(trace.correct))] * len(labels)
    targets = [None if label is None else float(label) for label in labels]
    for step, value in enumerate(trace.values or ()) if loss == "soft" else ():
        # Rollouts leave a step unlabelled where their value is no evidence.
        if credited:  # a wrong step may still earn some
            targets[step] = targets[step] if value is None else value
        elif value is not None and not (labels[step] is None and trace.rollouts):
            _require_agreement(trace, step, targets[step], value)
            targets[step] = value
    mended, after_error = ends_right(trace) is not False, after_error or credited
    for step in reversed(range(labels.index(False) + 1 if False in labels else len(labels), len(labels))):
        if after_error and targets[step] is not None:
            mended = mended or credited or bool(labels[step])
        else:
            targets[step] = None if mended else 0.0
    return targets


def _require_agreement(trace: Trace, step: int, label: float | None, value: float) -> None:
    rolled_out = trace.rollouts or trace.labelled_by == "OmegaPRM"
    if label is not None and bool(label) != (value > 0 if rolled_out else value >= 0.5):
        raise InputError(
            f"In a trace of {prompt_text(trace.prompt)[:60]!r}, `labels` and `values` conflict: step {step} "
            f"is labelled {'right' if label else 'wrong'}, but has the value {value:g}. If you edited the "
            "label, make its value null. If the values are shares of rollouts, add `rollouts`. To ignore "
            "the values, set train.loss=hard."
        )


@dataclass
class StepEncoder:
    """Turns traces into examples, one at a time, and counts what it met."""

    encoder: Encoder
    limit: int  # tokens
    config: TrainConfig
    split: str = "auto"
    traces: int = 0
    labelled: int = 0
    given: Counter[bool] = field(default_factory=Counter)  # the data's own labels, by class
    truncated: Counter[bool] = field(default_factory=Counter)  # of those
    after_error: int = 0  # own labels after a first error, which gave way to another target
    right: float = 0  # the sum of the targets
    right_ends: int = 0
    steps: int = 0
    step_tokens: int = 0
    paragraphs: int = 0  # steps of several lines
    labelled_by: Counter[str] = field(default_factory=Counter)
    seen: bytearray = field(default_factory=bytearray)

    def store(self, traces: Iterable[Trace], path: Path) -> Store[StepExample]:
        store = Store.write(path, StepExample, self._examples(traces))
        self.require_usable()
        return store

    def require_usable(self) -> None:
        for right, count in self.truncated.items():
            share, kind = count / self.given[right], "right" if right else "wrong"
            lost = f"{count} of the {kind} labels ({share:.1%}) lie past the limit of {self.limit} tokens"
            if share > self.config.max_truncated:
                raise InputError(
                    f"{lost}. Raise train.max_tokens or take a model with a longer context; "
                    "or, to drop them, raise train.max_truncated (1 allows any share)."
                )
            log.warning("%s, and are dropped.", lost)
        if self.after_error:
            log.warning(
                "%d labels after a trace's first error are not used. train.after_error=true uses them.",
                self.after_error,
            )
        if not self.labelled:
            raise InputError("There is no labelled step to train on.")
        if self.right in (0, self.labelled):
            raise OneSided(
                f"Every step is labelled {'right' if self.right else 'wrong'}, so a PRM would give each the "
                "same score. It needs right and wrong steps. Check which column the labels were read from."
            )

    def right_solutions(self, source: str, path: Path) -> Store[StepExample]:
        """Those of a file that are not marked wrong."""

        def examples() -> Iterator[tuple[int, StepExample]]:
            for record in excluding(Reader(source).records(), self.config.exclude):
                if steps := steps_unless_wrong(record, self.split):
                    segments = self.encoder.encode(record.prompt, steps)
                    if sum(map(len, segments)) <= self.limit:
                        self.seen += bytes.fromhex(problem_key(record.prompt))
                        unlabelled = [None] * len(step_places(segments))
                        yield problem_number(record.prompt), StepExample(segments, unlabelled, True)

        store = Store.write(path, StepExample, examples())
        if (found := store.index.examples) < FEWEST_SOLUTIONS:
            raise InputError(
                f"train.carry_to needs {FEWEST_SOLUTIONS} right solutions of at most {self.limit} tokens; "
                f"{source} has {found}."
            )
        return store

    def trained_spec(self, spec: ModelSpec) -> ModelSpec:
        """With the rule that cut these traces, and with an end only if some of them end right."""
        split = spec.split if self.split == "auto" else self.split
        if split == "auto" and self.paragraphs > PARAGRAPH_SHARE * self.steps:
            split = "paragraphs"
        template = self.encoder.template if self.right_ends else spec.template
        if self.encoder.end and not template.end:
            log.warning(
                "No trace is known to end right, so the PRM cannot learn where a response ends, and may "
                "reward stopping early. Give whole solutions a `correct` column, or a last step that "
                "states the answer."
            )
        return spec.but(split=split, template=template)

    def problem_keys(self) -> Iterator[str]:
        return (self.seen[start : start + 8].hex() for start in range(0, len(self.seen), 8))

    def class_weights(self) -> ClassWeights:
        if self.config.class_weights != "balanced":
            return self.config.class_weights
        return ClassWeights(
            right=self.labelled / (2 * self.right), wrong=self.labelled / (2 * (self.labelled - self.right))
        )

    def note(self, trace: Trace) -> None:
        """Count it, and how its steps were cut."""
        if "auto" != trace.split != self.split != "auto":
            rules = sorted([trace.split, self.split])
            raise InputError(
                f"The traces were split into steps by different rules: {rules}. Train on traces that share "
                "one rule."
            )
        self.split = self.split if trace.split == "auto" else trace.split
        self.traces += 1
        name = _FOLDERS.sub("", trace.labelled_by or "")
        if name and (name in self.labelled_by or len(self.labelled_by) < MOST_SOURCES):
            self.labelled_by[name] += 1
        self.steps += len(trace.steps)
        if not (task_of(trace).long_answer or trace.is_run):
            self.paragraphs += sum(
                len(split_steps(step, "lines")) > 1 for step in trace.steps if "\n" in step
            )

    def _examples(self, traces: Iterable[Trace]) -> Iterator[tuple[int, StepExample]]:
        with progress("Encode", None) as bar:
            for trace in traces:
                self.note(trace)
                if example := self._example(trace):
                    self.seen += bytes.fromhex(problem_key(trace.posed))
                    for one in (example, *self._tricks(trace, example)):
                        yield problem_number(trace.posed), one
                bar.advance()
            bar.stop_early()

    def _example(self, trace: Trace) -> StepExample | None:
        targets = step_targets(trace, self.config.loss, self.config.after_error)
        right = ends_right(trace)
        segments = self.encoder.encode(trace.prompt, trace.segments, finished=right is not None)
        end = segments.pop() if self.encoder.end and right is not None else ()
        tokens = sum(map(len, segments))
        ends = bool(end) and tokens + len(end) <= self.limit
        by_outcome = self.config.on_outcomes or trace.has_only_outcome
        # A target that only follows from an earlier error is not the data's own, and so is no loss.
        own = [
            None if t is None else bool(t) if by_outcome else label
            for t, label in zip(targets, trace.labels, strict=True)
        ]
        self.given.update(label for label in own if label is not None)
        if not self.config.on_outcomes and False in trace.labels:
            later = list(zip(trace.labels, targets, strict=True))[trace.labels.index(False) + 1 :]
            self.after_error += sum(
                label is not None and (t is None or (label and not t)) for label, t in later
            )
        while (
            targets
            and not ends
            and (isinstance(segments[-1], Context) or targets[-1] is None or tokens > self.limit)
        ):
            tokens -= len(dropped := segments.pop())
            if not isinstance(dropped, Context):
                targets.pop()
                if (label := own.pop()) is not None:
                    self.truncated[label] += 1
        if not targets:
            return None
        self.labelled += sum(target is not None for target in targets)
        self.step_tokens += Example(segments).step_tokens
        self.right += sum(filter(None, targets))
        error = trace.first_error
        if error is None:
            known = NO_ERROR if len(targets) == len(trace.labels) else None
        else:
            known = error if error != "unknown" and error < len(targets) else None
        correct = targets[-1] == 1 if by_outcome else error is None
        if not ends:
            return StepExample(segments, targets, correct, known)
        self.right_ends += bool(right)
        targets.append(trace.credit if trace.credit and self.config.loss == "soft" else float(bool(right)))
        return StepExample([*segments, end], targets, correct and bool(right), known, True)

    def _tricks(self, trace: Trace, example: StepExample) -> Iterator[StepExample]:
        """A right trace, spoiled twice. A policy's own traces seldom show what it will try under RL."""
        if not (example.ends and ends_right(trace)):
            return
        for spoiled, wrong_from in spoiled_twice(trace, random.Random(self.traces)):
            segments = self.encoder.encode(trace.prompt, spoiled, finished=True)
            steps = sum(map(is_step, spoiled))
            unjudged = steps if wrong_from is None else wrong_from
            targets = [None if step < unjudged else 0.0 for step in range(steps + 1)]
            if sum(map(len, segments)) <= self.limit:
                yield StepExample(segments, targets, False, ends=True, trick=True)


def steps_unless_wrong(record: Trace | Problem, split: str) -> Sequence[Segment]:
    if isinstance(record, Problem):
        return split_steps(record.solution or "", split)
    return [] if record.correct is False or False in record.labels else record.cut(split).segments


def pair_store(examples: Store[StepExample], path: Path) -> Store[Pair]:
    found = ((number, pair) for number, problem in enumerate(examples.problems()) for pair in pairs(problem))
    store = Store.write(path, Pair, found)
    if not store.index.examples:
        raise InputError(
            "train.loss is pairwise, but no right and wrong step follow the same prefix. "
            "Label several traces for each problem, or use another loss."
        )
    return store


def excluding(records: Iterable[R], source: str | None) -> Iterator[R]:
    """Without those whose problem is in the file `source`."""
    keys, left_out = problem_keys(source) if source else set(), 0
    for record in records:
        if keys and problem_key(record.prompt) in keys:
            left_out += 1
        else:
            yield record
    if left_out:
        log.warning("%d traces are left out, since their problems are in %s.", left_out, source)
