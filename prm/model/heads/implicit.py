"""The head of an implicit PRM, which is a language model whose log-probabilities are its scores."""

import torch
from torch import Tensor, nn

from prm.model.config import HeadConfig
from prm.model.heads.likelihood import by_trace
from prm.model.heads.linear import Head
from prm.model.states import States
from prm_kernels import StepScores
from prm_kernels.ops.scores import Aggregate


class ImplicitHead(Head):
    """A step's logit is `weight * value + bias`. Those two are fitted after training, and not by it."""

    needs_logprobs = True

    def __init__(self, config: HeadConfig, width: int = 1, weight: float = 1.0, bias: float = 0.0) -> None:
        super().__init__(config, 1)
        self.weight, self.bias = (nn.Parameter(torch.tensor([one]), False) for one in (weight, bias))

    def forward(
        self,
        states: States,
        logprobs: Tensor | None,
        aggregate: Aggregate,
        temperature: float,
        targets: Tensor | None = None,
        loss_weights: Tensor | None = None,
    ) -> StepScores:
        """Where the reference counts, its log-probabilities have been taken off `logprobs`."""
        assert logprobs is not None
        values = step_values(logprobs, states.lengths, bool(self.config.reference))[:, None]
        own = States(values, torch.arange(len(values), device=values.device), states.lengths)
        return super().forward(own, None, aggregate, temperature, targets, loss_weights)


def step_values(logprobs: Tensor, lengths: list[list[int]], reference: bool) -> Tensor:
    """[steps] -> [steps]. Of log-ratios to the reference, the sum so far. Without it, the lowest so far.

    A sum of plain log-probabilities would fall with every step, however sound.
    """
    table, index = by_trace(logprobs, lengths)
    return (table.cumsum(1) if reference else table.cummin(1).values).flatten()[index]
