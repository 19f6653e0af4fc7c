"""A sink is one more logit in a head's softmax, with no value. Libraries lack it, so it becomes a key.

That key has a feature of its own, in which each query holds its head's logit.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

FEATURES = 8  # fast attention needs a head size that is a multiple of this


def with_logits(query: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """[tokens, heads, dim] and [heads] -> [tokens, heads, dim + FEATURES]."""
    logits = (sinks / scale).to(query.dtype).expand(len(query), -1)[..., None]
    return torch.cat([query, pad(logits, (0, FEATURES - 1))], 2)


def with_sink(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """[..., tokens, kv heads, dim], with the sink as one more token at the end."""
    key, value = (pad(states, (0, FEATURES, 0, 0, 0, 1)) for states in (key, value))
    key[..., -1, :, -FEATURES] = 1
    return key, value
