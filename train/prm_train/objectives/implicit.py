"""The losses of an implicit PRM. A trace's reward is beta times its log-ratio to the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from prm.model.reward_model import RewardModel
from prm_kernels import Segments, TreePlan
from prm_kernels.ops.layout import segment_sums
from prm_train.config import ClassWeights
from prm_train.objectives.base import Example, Losses, Objective, Totals
from prm_train.objectives.steps import StepExample, weighted

# By default, beta is this over a response's mean tokens. That gives the paper's 0.05 at 500 tokens.
BETA_TOKENS = 25


@dataclass(frozen=True)
class TracePair(Example):
    """`segments` holds the prompt, the right trace's segments, and from `wrong_from` the wrong one's."""

    wrong_from: int

    @property
    def traces(self) -> list[Segments]:
        return [self.segments[: self.wrong_from], [self.segments[0], *self.segments[self.wrong_from :]]]


def trace_pairs(examples: Sequence[StepExample]) -> Iterator[TracePair]:
    """Of one problem. Each distinct trace is in a pair, and there are no more pairs than that needs."""
    if all(one.correct or one.trick for one in examples):  # tricks alone teach nothing of errors
        return
    right, wrong = (
        list({repr(one.segments): one.segments for one in examples if one.correct == side}.values())
        for side in (True, False)
    )
    for better, worse in islice(zip(cycle(right), cycle(wrong), strict=False), max(len(right), len(wrong))):
        yield TracePair([*better, *worse[1:]], len(better))


def outcome_loss(rewards: Tensor, correct: Tensor, weights: ClassWeights) -> Tensor:
    """Both [traces] -> [traces]."""
    return binary_cross_entropy_with_logits(rewards, *weighted(correct, weights), reduction="none")


class ImplicitObjective(Objective[StepExample | TracePair]):
    """Cross-entropy against each trace's outcome; or, on pairs, DPO's loss."""

    def __init__(self, model: RewardModel, beta: float, weights: ClassWeights, lm_loss_weight: float) -> None:
        super().__init__()
        self.model, self.beta, self.weights, self.lm_loss_weight = model, beta, weights, lm_loss_weight

    def totals(self, batch: Sequence[StepExample | TracePair]) -> Totals:
        right = [one.traces[0] for one in batch if isinstance(one, TracePair) or one.correct]
        return {"examples": len(batch), "right_tokens": sum(Example(one).step_tokens for one in right)}

    def losses(self, plan: TreePlan, examples: Sequence[StepExample | TracePair], totals: Totals) -> Losses:
        offsets = plan.offsets(map(len, plan.steps))
        reference = segment_sums(self.model.reference_logprobs(plan), offsets)
        own = segment_sums(self.model.backbone(plan, logprobs=True)[1].steps, offsets)
        rewards = self.beta * (own - reference)
        if outcomes := [one.correct for one in examples if isinstance(one, StepExample)]:
            correct = torch.tensor(outcomes, dtype=torch.float32, device=plan.device)
            each, hits = outcome_loss(rewards, correct, self.weights), (rewards >= 0) == correct
            likelihood = (own * correct).sum()
        else:
            better, worse = rewards.view(-1, 2).unbind(1)
            each, hits, likelihood = -logsigmoid(better - worse), better > worse, own[::2].sum()
        return {
            "loss": each.sum() / totals["examples"]
            - self.lm_loss_weight * likelihood / max(1, totals["right_tokens"]),
            "accuracy": hits.sum() / totals["examples"],
        }
