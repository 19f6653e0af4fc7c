"""The objective seam."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor, nn

from prm_kernels import Segments, TreePlan
from prm_kernels.tree import step_places


@dataclass(frozen=True)
class Example:
    segments: Segments

    @property
    def traces(self) -> list[Segments]:
        return [self.segments]

    @property
    def counts(self) -> bool:
        """Whether it takes a place in a batch."""
        return True

    @property
    def step_tokens(self) -> int:
        return sum(len(self.segments[place]) for place in step_places(self.segments))


E = TypeVar("E", bound=Example)
T = TypeVar("T")
Totals = dict[str, int]
Losses = dict[str, Tensor]


class Objective(nn.Module, ABC, Generic[E]):
    """The module that DeepSpeed wraps. Under ZeRO-3, weights are whole only inside its `forward`."""

    def totals(self, batch: Sequence[E]) -> Totals:
        """Counts over the whole batch. Dividing by these makes an update independent of how it is split."""
        return {"tokens": sum(example.step_tokens for example in batch)}

    @abstractmethod
    def losses(self, plan: TreePlan, examples: Sequence[E], totals: Totals) -> Losses:
        """These examples' share of the batch's `loss`, and of other metrics. `plan` holds their traces."""

    def forward(self, work: Callable[[], T]) -> T:
        return work()
