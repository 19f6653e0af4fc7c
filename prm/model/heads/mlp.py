"""The head of Qwen's PRMs: a linear layer and a ReLU before the plain head."""

import torch
from torch import nn

from prm.model.config import HeadConfig
from prm.model.heads.linear import Head
from prm.model.states import States


class MLPHead(Head):
    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__(config, width)
        self.inner = nn.Linear(width, width)

    def features(self, states: States) -> States:
        hidden = self.inner(states.hidden.index_select(0, states.ends).to(self.weight.dtype)).relu()
        return States(hidden, torch.arange(len(hidden), device=hidden.device), states.lengths)
