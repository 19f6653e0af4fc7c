"""The same work in plain transformers, on the same token ids."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def flat(trace) -> Tensor:
    return torch.tensor([token for segment in trace for token in segment])


@torch.inference_mode()
def score(model, weight: Tensor, traces, batch_size: int, by_length: bool = False) -> list[list[float]]:
    """Each trace's step scores under a linear head without bias."""
    order = sorted(range(len(traces)), key=lambda i: sum(map(len, traces[i])) if by_length else i)
    scores = {}
    for start in range(0, len(order), batch_size):
        numbers = order[start : start + batch_size]
        ids = pad_sequence([flat(traces[i]) for i in numbers], batch_first=True, padding_value=-1).to(
            model.device
        )
        # At its best it drops the usual mask: padding on the right lies in every token's future anyway.
        mask = None if by_length else (ids >= 0).long()
        hidden = model.base_model(ids.clamp(min=0), attention_mask=mask, use_cache=False).last_hidden_state
        for states, number in zip(hidden, numbers, strict=True):
            ends = [stop - 1 for stop in accumulate(map(len, traces[number]))][1:]
            scores[number] = (states[ends].float() @ weight).sigmoid()
    return [scores[number].tolist() for number in range(len(traces))]
