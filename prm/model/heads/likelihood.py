"""A head that also reads how likely the model finds each step."""

import torch
from torch import Tensor, nn

from prm.model.config import HeadConfig
from prm.model.heads.linear import Head
from prm_kernels.ops.layout import upload


class LikelihoodHead(Head):
    """Adds learned multiples of the step's log-probability, and of the lowest one before it.

    Without the second, a step that soundly continues an error would look right.
    """

    needs_logprobs = True

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__(config, width)
        self.logprob_scale = nn.Parameter(torch.ones(1))
        self.earlier_scale = nn.Parameter(torch.ones(1))

    def shift(self, logprobs: Tensor | None, lengths: list[list[int]]) -> Tensor:
        assert logprobs is not None
        pooled = self.pooled(logprobs, lengths)
        return self.logprob_scale * pooled + self.earlier_scale * _lowest_before(pooled, lengths)

    def pooled(self, logprobs: Tensor, lengths: list[list[int]]) -> Tensor:
        if self.config.logprob == "mean":
            return logprobs / upload(torch.tensor([n for steps in lengths for n in steps]), logprobs.device)
        return -torch.log1p(-logprobs) if self.config.logprob == "log" else logprobs

    def migrated(self, weights: dict[str, Tensor], format_version: int) -> dict[str, Tensor]:
        """Version 1 read each step's own log-probability alone."""
        return weights | ({"earlier_scale": torch.zeros(1)} if format_version == 1 else {})


def by_trace(values: Tensor, lengths: list[list[int]]) -> tuple[Tensor, Tensor]:
    """[steps] as a table with a row for each trace, which begins with 0; and their places in it, if flat."""
    width = max(map(len, lengths)) + 1
    places = [row * width + step + 1 for row, steps in enumerate(lengths) for step in range(len(steps))]
    index = upload(torch.tensor(places), values.device)
    return values.new_zeros(len(lengths) * width).index_put((index,), values).view(-1, width), index


def _lowest_before(values: Tensor, lengths: list[list[int]]) -> Tensor:
    """[steps] -> [steps], within each trace. A first step gets 0, which no log-probability exceeds."""
    table, index = by_trace(values, lengths)
    return table.cummin(1).values.flatten()[index - 1]
