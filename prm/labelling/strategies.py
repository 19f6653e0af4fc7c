"""Where to spend rollouts. A strategy is a generator, so that many problems can share the policy's batches.

It yields how many more rollouts it wants from each prefix, finds them in the evidence when it is resumed, and
returns its traces.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from prm.labelling.config import LabelConfig
from prm.labelling.evidence import Evidence
from prm.samples import Sample

Wanted = dict[str, int]
# A response with no readable answer is as wrong as any other.
FAILED = ("wrong", "undecided")


@dataclass
class StepLabels:
    """A label for each step of a sample, and perhaps a value."""

    sample: Sample
    labels: list[bool | None]
    values: list[float | None]

    @classmethod
    def of_outcome(cls, sample: Sample) -> Self:
        """The last step needs no rollout: the verifier has judged it."""
        earlier = [None] * len(sample.prefixes)
        return cls(sample, [*earlier, sample.correct], [*earlier, sample.credit])

    def set(self, step: int, value: float | None, sound: bool = False) -> None:
        self.labels[step], self.values[step] = sound or (None if value is None else False), value


Labelling = Generator[Wanted, None, list[StepLabels]]
Strategy = Callable[[Sequence[Sample], Evidence, LabelConfig], Labelling]


def with_evidence(
    strategy: Strategy, samples: Sequence[Sample], evidence: Evidence, config: LabelConfig
) -> Labelling:
    """The strategy's labels, if the policy can solve the problem; else only the verifier's verdicts.

    Where it cannot, rollouts fail from sound steps too, and the first step would get the blame.
    """
    if not (evidence.given or evidence.solved or evidence.partial or strategy is positions):
        return [StepLabels.of_outcome(sample) for sample in samples]
    traces = yield from strategy(samples, evidence, config)
    if evidence.given and not evidence.solved and any(False in marks.labels[:-1] for marks in traces):
        yield {"": config.rollouts}
    for marks in [] if evidence.solved else traces:
        marks.labels[:] = [*(label or None for label in marks.labels[:-1]), marks.sample.correct]
        if strategy is not positions:  # whose values are wanted for their own sake
            marks.values[:] = [*(value or None for value in marks.values[:-1]), marks.sample.credit]
    return traces


def outcome(samples: Sequence[Sample], evidence: Evidence, config: LabelConfig) -> Labelling:
    """No rollouts: only the verifier's verdicts, which are all that an implicit PRM needs."""
    yield from ()
    return [StepLabels.of_outcome(sample) for sample in samples]


def every_step(samples: Sequence[Sample], evidence: Evidence, config: LabelConfig) -> Labelling:
    """Math-Shepherd. With `stop_at_error` it goes depth by depth, and spends nothing after a first error."""
    if not config.stop_at_error:
        yield topped_up(
            (prefix for sample in samples for prefix in sample.prefixes), evidence, config.rollouts
        )
    traces = active = [StepLabels.of_outcome(sample) for sample in samples]
    step = 0
    while active := [marks for marks in active if step < len(marks.sample.prefixes)]:
        yield topped_up((marks.sample.prefixes[step] for marks in active), evidence, config.rollouts)
        for marks in active:
            marks.set(
                step, soft_value(prefix := marks.sample.prefixes[step], evidence), evidence.vouches(prefix)
            )
            if config.stop_at_error and marks.values[step] == 0:
                marks.set(-1, None)
        active = [marks for marks in active if marks.labels[-1] is not None]
        step += 1
    return traces


def positions(samples: Sequence[Sample], evidence: Evidence, config: LabelConfig) -> Labelling:
    """Values at evenly spaced steps. Nothing is cut and nothing vouches, since a model may recover."""

    def chosen(sample: Sample) -> Sequence[int]:
        steps, count = len(sample.steps), config.positions
        return (
            range(steps - 1)
            if steps <= count + 1
            else [i * steps // (count + 1) - 1 for i in range(1, count + 1)]
        )

    yield topped_up((s.prefixes[step] for s in samples for step in chosen(s)), evidence, config.rollouts)
    traces = [StepLabels.of_outcome(sample) for sample in samples]
    for marks in traces:
        for step in chosen(marks.sample):
            tally = evidence[marks.sample.prefixes[step]]
            marks.set(step, tally.value, tally.right > 0)
    return traces


def bisect(samples: Sequence[Sample], evidence: Evidence, config: LabelConfig) -> Labelling:
    """A few rollouts steer the search, and only the step that it ends on gets enough to be sure."""
    root = evidence[""]
    enough = config.rollouts if evidence.given else failures_to_blame(root.right, root.tried, config)
    while True:
        probes = [
            _probe(sample, evidence, enough, config.rollouts) for sample in samples if not sample.correct
        ]
        if not (wanted := dict(filter(None, probes))):
            break
        yield wanted
    traces = [up_to_first_error(sample, evidence) for sample in samples]
    for marks in traces:
        marks.values[:] = [None] * len(marks.values)  # stopping at the first success would bias them
    return traces


def failures_to_blame(right: int, tried: int, config: LabelConfig) -> int:
    """A sound prefix is at least as easy as its problem, so this many failures in a row are no accident."""
    if not config.doubt:
        return config.rollouts
    chance = (right + 1) / (tried + 2)
    return min(config.rollouts, math.ceil(math.log(config.doubt) / math.log(1 - chance)))


def _probe(sample: Sample, evidence: Evidence, enough: int, most: int) -> tuple[str, int] | None:
    """The prefix to roll out next and how often; None once the first error is found."""

    def short_of(step: int, failures: int) -> int:
        tally = evidence[sample.prefixes[step]]
        return max(0, min(failures - tally.tried + tally.cut_off, most - tally.tried))

    good, last, few = evidence.last_vouched(sample), len(sample.prefixes), math.ceil(enough / 3)
    bad = next((step for step in range(good + 1, last) if not short_of(step, few)), last)
    if bad == last == good + 1:
        return None
    step, failures = ((good + bad) // 2, few) if bad - good > 1 else (bad, enough)
    # Each round doubles the rollouts, since one success ends the probe.
    count = min(short_of(step, failures), max(1, evidence[sample.prefixes[step]].tried))
    return (sample.prefixes[step], count) if count else None


def up_to_first_error(sample: Sample, evidence: Evidence) -> StepLabels:
    """Sound as far as something vouches; then wrong, if the rollouts from the next step can tell."""
    marks = StepLabels.of_outcome(sample)
    good = evidence.last_vouched(sample)
    for step, prefix in enumerate(sample.prefixes[: good + 1]):
        marks.labels[step] = True
        marks.values[step] = soft_value(prefix, evidence) if evidence[prefix].tried else None
    if good + 1 < len(sample.prefixes) and (value := evidence[sample.prefixes[good + 1]].value) is not None:
        marks.set(good + 1, value)
        marks.set(-1, None)
    return marks


def soft_value(prefix: str, evidence: Evidence) -> float | None:
    tally = evidence[prefix]
    if tally.value == 0 and evidence.vouches(prefix):
        return 1 / (tally.tried + 1)  # what ended right counts as a rollout, or this would deny the label
    return tally.value


def topped_up(prefixes: Iterable[str], evidence: Evidence, rollouts: int) -> Wanted:
    return {
        prefix: rollouts - evidence[prefix].tried for prefix in prefixes if evidence[prefix].tried < rollouts
    }
