"""A backbone and a head: one logit for each step."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prm.model.backbone import Backbone, Logprobs
from prm.model.config import HeadConfig
from prm.scoring import Aggregate
from prm_kernels import StepScores, TreePlan, step_scores


class Head(nn.Module):
    """`weight . state + bias`; the likelihood head adds a learned multiple of the step's log-probability."""

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))
        if config.kind == "likelihood":
            self.logprob_scale = nn.Parameter(torch.ones(1))

    def forward(
        self,
        plan: TreePlan,
        hidden: Tensor,
        logprobs: Logprobs | None,
        aggregate: Aggregate,
        temperature: float,
        targets: Tensor | None,
        loss_weights: Tensor | None,
    ) -> StepScores:
        spans = [plan.spans[node] for node in plan.step_nodes()]
        shift = None
        if logprobs is not None:
            shift = self.logprob_scale * logprobs.steps
            if self.config.logprob == "mean":
                shift = shift / plan.index([len(span) for span in spans])
        return step_scores(
            hidden,
            plan.index([span[-1] for span in spans]),
            plan.offsets(len(path) - 1 for path in plan.paths),
            self.weight,
            self.bias,
            shift=shift,
            temperature=temperature,
            aggregate=aggregate,
            targets=targets,
            loss_weights=loss_weights,
        )


class RewardModel(nn.Module):
    def __init__(self, model: PreTrainedModel, head: HeadConfig) -> None:
        super().__init__()
        self.backbone = Backbone(model)
        self.head = Head(head, model.get_output_embeddings().in_features)

    def forward(
        self,
        plan: TreePlan,
        aggregate: Aggregate = "min",
        temperature: float = 1.0,
        targets: Tensor | None = None,
        loss_weights: Tensor | None = None,
    ) -> tuple[StepScores, Logprobs | None]:
        """Scores for `plan.step_nodes()`, and the likelihood head's log-probabilities."""
        hidden, logprobs = self.backbone(plan, logprobs=self.head.config.kind == "likelihood")
        return self.head(plan, hidden, logprobs, aggregate, temperature, targets, loss_weights), logprobs
