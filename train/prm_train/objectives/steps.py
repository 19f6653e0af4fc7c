"""The PRM's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prm.model.reward_model import RewardModel
from prm_kernels import TreePlan
from prm_train.objectives.base import Example, Objective, Totals


@dataclass(frozen=True)
class StepExample(Example):
    targets: Sequence[float | None]  # one for each step; None is left out of the loss
    correct: bool  # every step is right


class StepObjective(Objective[StepExample]):
    """Mean cross-entropy of the labelled steps, plus the likelihood head's language-model loss."""

    def __init__(self, model: RewardModel, lm_loss_weight: float) -> None:
        super().__init__()
        self.model = model
        self.lm_loss_weight = lm_loss_weight

    def totals(self, batch: Sequence[StepExample]) -> Totals:
        return {
            "steps": sum(target is not None for example in batch for target in example.targets),
            "correct_tokens": sum(example.step_tokens for example in batch if example.correct),
        }

    def forward(self, plan: TreePlan, examples: Sequence[StepExample], totals: Totals) -> Tensor:
        rows = [(t or 0.0, t is not None, e.correct) for e in examples for t in e.targets]
        targets, labelled, correct = torch.tensor(rows, dtype=torch.float32, device=plan.device).unbind(1)
        output, logprobs = self.model(plan, targets=targets, loss_weights=labelled)
        loss = output.loss / totals["steps"]
        if logprobs is None:
            return loss
        return loss - self.lm_loss_weight * (logprobs.steps * correct).sum() / max(
            1, totals["correct_tokens"]
        )
