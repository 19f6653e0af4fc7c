"""The clipped policy gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_train.objectives.base import Example, Objective, Shares, Totals


@dataclass(frozen=True)
class Episode(Example):
    """The ids that were sampled. Both lists have one entry for each token after the prompt."""

    logprobs: Sequence[float]
    advantages: Sequence[float]


def clipped_loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """All [tokens] -> [tokens]."""
    ratio = (logprobs - sampled).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


class PolicyGradientObjective(Objective[Episode]):
    def __init__(self, backbone: Backbone, clip: float, temperature: float) -> None:
        super().__init__()
        self.backbone = backbone
        self.clip = clip
        self.temperature = temperature

    def shares(self, plan: TreePlan, examples: Sequence[Episode], totals: Totals) -> Shares:
        _, logprobs = self.backbone(plan, logprobs=True, temperature=self.temperature)
        sampled = logprobs.tokens.new_tensor([value for e in examples for value in e.logprobs])
        advantages = logprobs.tokens.new_tensor([value for e in examples for value in e.advantages])
        losses = clipped_loss(logprobs.tokens, sampled, advantages, self.clip)
        return {"loss": losses.sum() / totals["tokens"]}
