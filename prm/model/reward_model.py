"""A backbone and a head: one logit for each step."""

from itertools import accumulate

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prm.model.backbone import Backbone
from prm.model.config import HeadConfig
from prm.model.states import Logprobs, States
from prm.scoring import Aggregate
from prm_kernels import StepScores, TreePlan, step_scores


class Head(nn.Module):
    """`weight . state + bias`; the likelihood head adds learned multiples of two log-probabilities.

    They are the step's own and the lowest before it, without which a step that soundly continues an error
    would look right. The MLP head first takes the state through a linear layer and a ReLU.
    """

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))
        if config.kind == "likelihood":
            self.logprob_scale = nn.Parameter(torch.ones(1))
            self.earlier_scale = nn.Parameter(torch.ones(1))
        if config.kind == "mlp":
            self.inner = nn.Linear(width, width)

    def forward(
        self,
        states: States,
        logprobs: Tensor | None,
        aggregate: Aggregate,
        temperature: float,
        targets: Tensor | None = None,
        loss_weights: Tensor | None = None,
    ) -> StepScores:
        """`logprobs` has one sum for each step, and is for the likelihood head."""
        shift = None
        if logprobs is not None:
            pooled = self.pooled(logprobs, states.lengths)
            shift = self.logprob_scale * pooled + self.earlier_scale * _lowest_before(pooled, states.lengths)
        hidden, ends = states.hidden, states.ends
        if self.config.kind == "mlp":
            hidden = self.inner(hidden.index_select(0, ends).to(self.weight.dtype)).relu()
            ends = torch.arange(len(ends), device=ends.device)
        return step_scores(
            hidden,
            ends,
            states.ends.new_tensor([0, *accumulate(map(len, states.lengths))]),
            self.weight,
            self.bias,
            shift=shift,
            temperature=temperature,
            aggregate=aggregate,
            targets=targets,
            loss_weights=loss_weights,
            check_values=targets is not None,
        )

    def pooled(self, logprobs: Tensor, lengths: list[list[int]]) -> Tensor:
        if self.config.logprob == "mean":
            return logprobs / logprobs.new_tensor([n for steps in lengths for n in steps])
        return -torch.log1p(-logprobs) if self.config.logprob == "log" else logprobs


def _lowest_before(values: Tensor, lengths: list[list[int]]) -> Tensor:
    """[steps] -> [steps], within each trace. A first step gets 0, which no log-probability exceeds."""
    width = max(map(len, lengths)) + 1
    places = [row * width + step for row, steps in enumerate(lengths) for step in range(len(steps))]
    index = torch.tensor(places, device=values.device)
    table = values.new_zeros(len(lengths) * width).index_put((index + 1,), values).view(-1, width)
    return table.cummin(1).values.flatten()[index]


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
        states, logprobs = self.backbone(plan, logprobs=self.head.config.kind == "likelihood")
        sums = None if logprobs is None else logprobs.steps
        return self.head(states, sums, aggregate, temperature, targets, loss_weights), logprobs
