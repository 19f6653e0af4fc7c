"""What a forward pass hands to the heads and objectives, whichever path it took.

They must be tuples. ZeRO-3 looks into nothing else, and would not fetch the weights for their backward pass.
"""

from typing import NamedTuple

from torch import Tensor


class States(NamedTuple):
    hidden: Tensor  # [rows, width], final and normalised
    ends: Tensor  # the row of each step's last token, trace after trace
    lengths: list[list[int]]  # the tokens in each step of each trace


class Logprobs(NamedTuple):
    """Of the steps' tokens, trace after trace; prompts are left out."""

    tokens: Tensor
    steps: Tensor
