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


@torch.inference_mode()
def generate(model, prefixes: list[Tensor], draws: Tensor, end: list[int], choose) -> list[list[int]]:
    """A row for each prefix. `choose` and `draws` [rows, new tokens] make it sample the same tokens."""
    ids = pad_sequence(prefixes, batch_first=True, padding_value=-1, padding_side="left")
    never_greedy = torch.zeros(len(ids), dtype=torch.bool)

    def force(so_far: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits.log_softmax(-1), draws[:, so_far.shape[1] - ids.shape[1]], never_greedy)
        return logits.scatter_(1, chosen[:, None], torch.inf)

    output = model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        do_sample=False,
        logits_processor=[force],
        max_new_tokens=draws.shape[1],
        eos_token_id=end,
        pad_token_id=end[0],
    )
    rows = output[:, ids.shape[1] :].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in end), None)] for row in rows]
