"""Supervised fine-tuning."""

from collections.abc import Sequence

from torch import Tensor

from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_train.objectives.base import Example, Objective, Totals


class SFTObjective(Objective[Example]):
    """The mean negative log-probability of the tokens after the prompt."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, plan: TreePlan, examples: Sequence[Example], totals: Totals) -> Tensor:
        _, logprobs = self.backbone(plan, logprobs=True)
        return -logprobs.steps.sum() / totals["tokens"]
