"""The loss of PRIME's PRM, whose reference is the policy that sampled."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.nn.functional import binary_cross_entropy_with_logits

from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_kernels.ops.layout import segment_sums
from prm_train.objectives.base import Example, Losses, Objective, Totals
from prm_train.objectives.implicit import BETA_TOKENS

MOST_BETA = 0.3  # by default


@dataclass(frozen=True)
class Graded(Example):
    credit: float  # 1 for a correct one
    reference: float  # the log-probability of its response


class PrimeObjective(Objective[Graded]):
    def __init__(self, backbone: Backbone, beta: float | None, temperature: float) -> None:
        super().__init__()
        self.backbone, self.beta, self.temperature = backbone, beta, temperature

    def totals(self, batch: Sequence[Graded]) -> Totals:
        return super().totals(batch) | {"traces": len(batch)}

    def losses(self, plan: TreePlan, examples: Sequence[Graded], totals: Totals) -> Losses:
        beta = self.beta or min(MOST_BETA, BETA_TOKENS * totals["traces"] / totals["tokens"])
        _, logprobs = self.backbone(plan, logprobs=True, temperature=self.temperature)
        own = segment_sums(logprobs.steps, plan.offsets(map(len, plan.steps)))
        credits, reference = own.new_tensor([(one.credit, one.reference) for one in examples]).unbind(1)
        loss = binary_cross_entropy_with_logits(beta * (own - reference), credits, reduction="sum")
        return {"loss": loss / totals["traces"]}
