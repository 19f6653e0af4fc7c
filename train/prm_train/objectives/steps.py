"""The PRM's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prm.model.reward_model import RewardModel
from prm_kernels import TreePlan
from prm_train.config import ClassWeights
from prm_train.objectives.base import Example, Losses, Objective, Totals


@dataclass(frozen=True)
class StepExample(Example):
    targets: Sequence[float | None]  # one for each step; None is left out of the loss
    correct: bool  # every step is right
    first_error: int | None = None  # for validation, if it is among these steps
    ends: bool = False  # the last segment, and target, is the response's end
    trick: bool = False  # made from a right trace, and not in the data

    @property
    def counts(self) -> bool:
        return not self.trick


def weighted(targets: Tensor, weights: ClassWeights) -> tuple[Tensor, Tensor]:
    """Targets and weights that make plain cross-entropy `-right t log p - wrong (1 - t) log(1 - p)`."""
    right = weights.right * targets
    total = right + weights.wrong * (1 - targets)
    return right / total, total


class StepObjective(Objective[StepExample]):
    """Mean cross-entropy of the labelled steps, plus the likelihood head's language-model loss."""

    def __init__(
        self, model: RewardModel, lm_loss_weight: float, weights: ClassWeights | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.lm_loss_weight = lm_loss_weight
        self.weights = weights or ClassWeights()

    def totals(self, batch: Sequence[StepExample]) -> Totals:
        return {
            "steps": sum(target is not None for example in batch for target in example.targets),
            "correct_tokens": sum(example.step_tokens for example in batch if example.correct),
        }

    def losses(self, plan: TreePlan, examples: Sequence[StepExample], totals: Totals) -> Losses:
        rows = [(t or 0.0, t is not None, e.correct) for e in examples for t in e.targets]
        targets, labelled, correct = torch.tensor(rows, dtype=torch.float32, device=plan.device).unbind(1)
        shifted, weights = weighted(targets, self.weights)
        output, logprobs = self.model(plan, targets=shifted, loss_weights=weights * labelled)
        loss = output.loss / totals["steps"]
        if logprobs is not None:
            likelihood = (logprobs.steps * correct).sum() / max(1, totals["correct_tokens"])
            loss = loss - self.lm_loss_weight * likelihood
        hits = ((output.logits >= 0) == (targets >= 0.5)) * labelled
        return {"loss": loss, "accuracy": hits.sum() / totals["steps"]}
