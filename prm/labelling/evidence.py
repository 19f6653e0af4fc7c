"""What the rollouts of one problem have shown so far."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from prm.policies.samples import Sample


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
    def decided(self) -> int:
        return sum(rollout.decided for rollout in self.rollouts)

    @property
    def value(self) -> float | None:
        """With most rollouts cut off or undecided, finding no right one is no evidence against a step."""
        return self.right / self.decided if self.right or 0 < self.tried <= 2 * self.decided else None


class Evidence:
    """Keyed by a prefix's text, so that equal prefixes are rolled out once."""

    def __init__(self, samples: Sequence[Sample], given: bool = False) -> None:
        self.given = given  # then the samples say nothing of how well the policy does
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._right: set[str] = set()
        self.add("", samples)

    def __getitem__(self, prefix: str) -> Tally:
        return self._tallies[prefix]

    def add(self, prefix: str, rollouts: Iterable[Sample]) -> None:
        for rollout in rollouts:
            self._tallies[prefix].rollouts.append(rollout)
            if rollout.correct:
                self._right.add(rollout.completion.text)

    def vouches(self, prefix: str) -> bool:
        """Whether some trace or rollout that ends right begins with this."""
        return any(text.startswith(prefix) for text in self._right)

    def last_vouched(self, sample: Sample) -> int:
        """The last step known to be sound, or -1. The final step is the verifier's to judge."""
        steps = reversed(range(len(sample.prefixes)))
        return next((step for step in steps if self.vouches(sample.prefixes[step])), -1)
