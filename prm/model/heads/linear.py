"""The head seam, and the plain head: `weight . state + bias`."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from prm.model.config import HeadConfig
from prm.model.states import States
from prm_kernels import StepScores, step_scores
from prm_kernels.ops.layout import upload
from prm_kernels.ops.scores import Aggregate


class Head(nn.Module):
    """One logit for each step. Another head overrides `features`, `shift` or both."""

    needs_logprobs = False  # of the steps, under the model's own language-model head

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))

    def features(self, states: States) -> States:
        """What the weight is multiplied with."""
        return states

    def shift(self, logprobs: Tensor | None, lengths: list[list[int]]) -> Tensor | None:
        """[steps], added to the logits. `lengths` are the tokens in each step of each trace."""
        return None

    def migrated(self, weights: dict[str, Tensor], format_version: int) -> dict[str, Tensor]:
        """Stored weights, as this release has them."""
        return weights

    def forward(
        self,
        states: States,
        logprobs: Tensor | None,
        aggregate: Aggregate,
        temperature: float,
        targets: Tensor | None = None,
        loss_weights: Tensor | None = None,
    ) -> StepScores:
        hidden, ends, lengths = self.features(states)
        return step_scores(
            hidden,
            ends,
            upload(torch.tensor([0, *accumulate(map(len, lengths))]), ends.device),
            self.weight,
            self.bias,
            shift=self.shift(logprobs, lengths),
            temperature=temperature,
            aggregate=aggregate,
            targets=targets,
            loss_weights=loss_weights,
            check_values=targets is not None,
        )
