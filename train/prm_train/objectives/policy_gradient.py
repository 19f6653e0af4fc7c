"""The clipped policy gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_train.objectives.base import Example, Losses, Objective, Totals


@dataclass(frozen=True)
class Episode(Example):
    """The ids that were sampled. Each list has one entry for each token after the prompt."""

    logprobs: Sequence[float]
    advantages: Sequence[float]
    reference: Sequence[float] = ()  # log-probabilities, if there is a KL term

    @property
    def response(self) -> list[int]:
        return [token for segment in self.segments[1:] for token in segment]


def clipped_loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """All [tokens] -> [tokens]."""
    ratio = (logprobs - sampled).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Both [tokens] -> [tokens]. Never negative; its mean on the policy's samples is their KL."""
    gap = (reference - logprobs).clamp(max=10)  # or one rare token could outweigh the batch
    return gap.exp() - gap - 1


class PolicyGradientObjective(Objective[Episode]):
    def __init__(self, backbone: Backbone, clip: float, temperature: float, kl: float = 0) -> None:
        super().__init__()
        self.backbone = backbone
        self.clip = clip
        self.temperature = temperature
        self.kl = kl

    def losses(self, plan: TreePlan, examples: Sequence[Episode], totals: Totals) -> Losses:
        _, logprobs = self.backbone(plan, logprobs=True, temperature=self.temperature)
        sampled = logprobs.tokens.new_tensor([value for e in examples for value in e.logprobs])
        advantages = logprobs.tokens.new_tensor([value for e in examples for value in e.advantages])
        ratios = (logprobs.tokens - sampled).exp()
        losses = {
            "loss": clipped_loss(logprobs.tokens, sampled, advantages, self.clip),
            "clipped": (ratios - 1).abs() > self.clip,
        }
        if self.kl:
            reference = sampled.new_tensor([value for e in examples for value in e.reference])
            losses["kl"] = kl_estimate(logprobs.tokens, reference)
            losses["loss"] = losses["loss"] + self.kl * losses["kl"]
        return {name: values.sum() / totals["tokens"] for name, values in losses.items()}
