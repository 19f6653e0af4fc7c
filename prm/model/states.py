"""What a forward pass hands to the heads and objectives, whichever path it took."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class States(NamedTuple):
    hidden: Tensor  # [rows, width], final and normalised
    ends: Tensor  # the row of each step's last token, trace after trace
    lengths: list[list[int]]  # the tokens in each step of each trace


@dataclass(frozen=True)
class Logprobs:
    """Of the steps' tokens, trace after trace; prompts are left out."""

    tokens: Tensor
    steps: Tensor
