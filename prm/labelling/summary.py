"""The counts of a labelling run. Those of its problems add up to it."""

from collections.abc import Sequence
from typing import Self

from pydantic import computed_field

from prm.records import Trace
from prm.results import Result
from prm.samples import count_outcomes


class LabelSummary(Result):
    problems: int = 0
    unsolved_problems: int = 0
    samples: dict[str, int] = count_outcomes([])
    rollouts: dict[str, int] = count_outcomes([])
    generated_tokens: int = 0  # of samples, rollouts and the reviewer
    rollout_tokens: int = 0
    every_step_tokens: int = 0  # estimated, for N rollouts from each step of each trace with nothing shared
    traces: int = 0
    right_steps: int = 0
    wrong_steps: int = 0
    unlabelled_steps: int = 0
    traces_at_zero: int = 0  # with a value of 0 that a later value follows
    recovered_traces: int = 0  # of those, with a later value above 0
    reviewer: dict[str, int] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def solve_rate(self) -> float | None:
        total = sum(self.samples.values())
        return self.samples["correct"] / total if total else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def saved_tokens(self) -> int:
        return self.every_step_tokens - self.rollout_tokens

    @computed_field  # type: ignore[prop-decorator]
    @property
    def recovery_rate(self) -> float | None:
        return self.recovered_traces / self.traces_at_zero if self.traces_at_zero else None

    def count_traces(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            self.traces += 1
            self.right_steps += trace.labels.count(True)
            self.wrong_steps += trace.labels.count(False)
            self.unlabelled_steps += trace.labels.count(None)
            values = [value for value in trace.values or [] if value is not None]
            if 0 in values[:-1]:
                self.traces_at_zero += 1
                self.recovered_traces += any(values[values.index(0) :])

    def __add__(self, other: Self) -> Self:
        def added(a: int | dict[str, int], b: int | dict[str, int]) -> int | dict[str, int]:
            if isinstance(a, dict) and isinstance(b, dict):
                return {key: a.get(key, 0) + b.get(key, 0) for key in a | b}
            return a + b  # type: ignore[operator]

        return self.model_copy(update={name: added(value, getattr(other, name)) for name, value in self})
