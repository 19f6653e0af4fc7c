"""A backbone and a head: one logit for each step."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from prm.model.backbone import Backbone
from prm.model.config import HeadConfig
from prm.model.heads import head_class
from prm.model.states import Logprobs
from prm_kernels import StepScores, TreePlan
from prm_kernels.ops.scores import Aggregate


class RewardModel(nn.Module):
    def __init__(self, model: PreTrainedModel, head: HeadConfig) -> None:
        super().__init__()
        self.backbone = Backbone(model)
        self.head = head_class(head.kind)(head, model.get_output_embeddings().in_features)

    def forward(
        self,
        plan: TreePlan,
        aggregate: Aggregate = "min",
        temperature: float = 1.0,
        targets: Tensor | None = None,
        loss_weights: Tensor | None = None,
    ) -> tuple[StepScores, Logprobs | None]:
        """Scores for `plan.step_nodes()`, and their log-probabilities if the head reads them."""
        states, logprobs = self.backbone(plan, logprobs=self.head.needs_logprobs)
        sums = None if logprobs is None else logprobs.steps
        return self.head(states, sums, aggregate, temperature, targets, loss_weights), logprobs
