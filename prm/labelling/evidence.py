"""What the rollouts of one problem have shown so far."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from prm.samples import Sample


@dataclass
class Tally:
    """The rollouts from one prefix, each as a whole solution."""

    rollouts: list[Sample] = field(default_factory=list)

    @property
    def tried(self) -> int:
        return len(self.rollouts)

    @property
    def right(self) -> int:
        return sum(rollout.correct for rollout in self.rollouts)

    @property
    def cut_off(self) -> int:
        return sum(rollout.outcome == "cut_off" for rollout in self.rollouts)

    @property
    def value(self) -> float | None:
        """Their mean credit. If most were cut off, that measures the token limit, and not the step."""
        usable = self.tried and 2 * self.cut_off <= self.tried
        return fmean(rollout.credit for rollout in self.rollouts) if usable else None


class Evidence:
    """Keyed by a prefix's text, so that equal prefixes are rolled out once."""

    def __init__(self, samples: Sequence[Sample], given: bool = False) -> None:
        self.given = given  # then the samples say nothing of how well the policy does
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._right: set[str] = set()
        self.partial = any(
            0 < sample.credit < 1 for sample in samples
        )  # whether any has earned partial credit
        if given:
            self._right.update(sample.completion.text for sample in samples if sample.correct)
        else:
            self.add("", samples)

    def __getitem__(self, prefix: str) -> Tally:
        return self._tallies[prefix]

    def add(self, prefix: str, rollouts: Iterable[Sample]) -> None:
        for rollout in rollouts:
            self._tallies[prefix].rollouts.append(rollout)
            self.partial |= 0 < rollout.credit < 1
            if rollout.correct:
                self._right.add(rollout.completion.text)

    @property
    def solved(self) -> bool:
        """Whether the policy has ever ended right. Until then, a failure says nothing of its prefix."""
        return any(tally.right for tally in self._tallies.values())

    def vouches(self, prefix: str) -> bool:
        """Whether some trace or rollout that ends right begins with this."""
        return any(text.startswith(prefix) for text in self._right)

    def last_vouched(self, sample: Sample) -> int:
        """The last step known to be sound, or -1. The final step is the verifier's to judge."""
        steps = reversed(range(len(sample.prefixes)))
        return next((step for step in steps if self.vouches(sample.prefixes[step])), -1)
