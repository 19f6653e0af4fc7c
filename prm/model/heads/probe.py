"""A head for a frozen model. It reads a step where the model was surprised, above all by a number.

A model that was never trained to judge keeps little of an error in a step's last state. It does expect
another number than a wrong one, and its middle layers tell that surprise from a mere choice of words.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from prm.model.config import HeadConfig
from prm.model.heads.linear import Head
from prm.model.states import States

if TYPE_CHECKING:
    from prm.model.backbone import Backbone

# In a step's mean state, a token counts by its surprisal: a number's in full, and any other's by this share.
WORD_SHARE = 0.1
_FLOOR = 1e-3  # so that a step with no surprise has a mean too
_NUMBER = re.compile(r"[ \u0120\u2581]?[0-9]+")  # as a vocabulary spells one

# A segment's sums begin with these. The weighted states of each layer follow.
WEIGHT, NUMBER_SURPRISAL, NUMBERS, WORD_SURPRISAL, ENDS = range(SCALARS := 5)
MEASURES = 2  # features beside the mean state


class ProbeHead(Head):
    """Its weight has a part for steps, a part for a response's end, and last the end's own bias."""

    needs_logprobs = True
    numbers: Tensor

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__(config, 2 * (width + MEASURES) + 1)
        self.layers: Sequence[int] = [config.layer or 0]  # training reads several; 0 is the last
        self.end = -1
        self.register_buffer("numbers", torch.zeros(0, dtype=torch.long), persistent=False)

    def bind(self, tokenizer: PreTrainedTokenizerBase) -> None:
        ids = sorted(token for text, token in tokenizer.get_vocab().items() if _NUMBER.fullmatch(text))
        self.numbers = torch.tensor(ids, dtype=torch.long, device=self.numbers.device)
        self.end = -1 if tokenizer.eos_token_id is None else tokenizer.eos_token_id

    def terms(
        self, backbone: "Backbone", ids: Tensor, logprobs: Tensor, before: Tensor, states: Sequence[Tensor]
    ) -> Tensor:
        """What each token adds to its segment's sums. `before` is the final state that predicts it.

        A number is measured against other numbers only, since whether one comes next is a matter of style.
        """
        which = ids[:, None] == self.numbers
        of_number = -(backbone.logits(before, self.numbers).log_softmax(1) * which).sum(1)
        of_word = -logprobs * ~(is_number := which.any(1))
        weight = of_number + WORD_SHARE * of_word + _FLOOR
        scalars = torch.stack([weight, of_number, is_number, of_word, ids == self.end], 1)
        return torch.cat(
            [scalars, *(F.rms_norm(s.float(), s.shape[1:]) * weight[:, None] for s in states)], 1
        )

    def features(self, states: States) -> States:
        """From the sums of each step."""
        sums = states.hidden.index_select(0, states.ends)
        own, end = described(sums), sums[:, ENDS, None].clamp(max=1)
        hidden = torch.cat([own * (1 - end), own * end, end], 1)
        return States(hidden, torch.arange(len(hidden), device=hidden.device), states.lengths)

    def fitted(self, steps: Tensor, ends: Tensor) -> None:
        """Take the weights of two fits to `described` rows, each followed by its bias."""
        self.weight = nn.Parameter(torch.cat([steps[:-1], ends[:-1], ends[-1:] - steps[-1:]]))
        self.bias = nn.Parameter(steps[-1:].clone())


def described(sums: Tensor) -> Tensor:
    """Of sums with one layer: the mean state, and how surprising the numbers are, in all and on average.

    An end has no number, and gives its own surprisal. No feature counts a step's words.
    """
    surprisal = torch.where(sums[:, ENDS] > 0, sums[:, WORD_SURPRISAL], sums[:, NUMBER_SURPRISAL])
    measures = torch.stack([surprisal, surprisal / (sums[:, NUMBERS] + 1)], 1).clamp(min=0).log1p()
    return torch.cat([sums[:, SCALARS:] / sums[:, WEIGHT, None], measures], 1)
