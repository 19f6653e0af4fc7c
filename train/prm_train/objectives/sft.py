"""Supervised fine-tuning."""

from collections.abc import Sequence

from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_train.objectives.base import Example, Losses, Objective, Totals


class SFTObjective(Objective[Example]):
    """The mean negative log-probability of the tokens after the prompt."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def losses(self, plan: TreePlan, examples: Sequence[Example], totals: Totals) -> Losses:
        _, logprobs = self.backbone(plan, logprobs=True)
        return {"loss": -logprobs.steps.sum() / totals["tokens"]}
