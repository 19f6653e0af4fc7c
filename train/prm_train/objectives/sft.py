"""Supervised fine-tuning."""

from collections.abc import Sequence

from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_train.objectives.base import Example, Losses, Objective, Totals


class SFTObjective(Objective[Example]):
    """The mean negative log-probability of the tokens after the prompt.

    Any step after a trace's first is its answer, and has the weight `answer_weight`.
    """

    def __init__(self, backbone: Backbone, answer_weight: float = 1) -> None:
        super().__init__()
        self.backbone, self._answer_weight = backbone, answer_weight

    def losses(self, plan: TreePlan, examples: Sequence[Example], totals: Totals) -> Losses:
        _, logprobs = self.backbone(plan, logprobs=True)
        weights = [self._answer_weight if place else 1 for steps in plan.steps for place in range(len(steps))]
        return {"loss": -(logprobs.steps * logprobs.steps.new_tensor(weights)).sum() / totals["tokens"]}
