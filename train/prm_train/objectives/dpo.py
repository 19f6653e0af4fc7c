"""Direct preference optimisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_train.objectives.base import Losses, Objective, Totals
from prm_train.objectives.pairs import Pair


@dataclass(frozen=True)
class ReadPair(Pair):
    """A prompt, the better response and the worse, which the reference has read already."""

    reference: float


# Each pair's margin under the reference.
Reference = Callable[[TreePlan, Sequence[Any]], list[float]]


def as_read(_: TreePlan, pairs: Sequence[ReadPair]) -> list[float]:
    return [pair.reference for pair in pairs]


def dpo_loss(margins: Tensor, reference: Tensor, beta: float) -> Tensor:
    """All [pairs] -> [pairs]. A margin is the better's log-probability less the worse's."""
    return -logsigmoid(beta * (margins - reference))


class DPOObjective(Objective[Pair]):
    """The margin can grow while both responses lose probability, so the better's own loss is added."""

    def __init__(
        self,
        backbone: Backbone,
        reference: Reference,
        beta: float,
        lm_loss_weight: float,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        self.backbone, self.reference = backbone, reference
        self.beta, self.lm_loss_weight, self.temperature = beta, lm_loss_weight, temperature

    def totals(self, batch: Sequence[Pair]) -> Totals:
        return {"pairs": len(batch), "tokens": sum(len(pair.segments[1]) for pair in batch)}

    def losses(self, plan: TreePlan, examples: Sequence[Pair], totals: Totals) -> Losses:
        margins = self.reference(plan, examples)
        _, logprobs = self.backbone(plan, logprobs=True, temperature=self.temperature)
        better, worse = logprobs.steps.view(-1, 2).unbind(1)
        reference = better.new_tensor(margins)
        preference = dpo_loss(better - worse, reference, self.beta).sum() / totals["pairs"]
        return {
            "loss": preference - self.lm_loss_weight * better.sum() / totals["tokens"],
            "margin": (better - worse - reference).sum() / totals["pairs"],
        }
