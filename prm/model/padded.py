"""The plain path, for models that cannot take a prefix tree: every trace is a row of a padded batch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from prm.model.states import Logprobs, States
from prm_kernels import Segments, TreePlan


def padded_batches(traces: Sequence[Segments], budget: int) -> Iterator[list[int]]:
    """Group traces of like length, so that a rectangle has at most `budget` tokens, or else one row."""
    lengths = [sum(map(len, trace)) for trace in traces]
    order = sorted(range(len(traces)), key=lambda number: -lengths[number])
    start = 0
    while start < len(order):
        rows = max(1, budget // lengths[order[start]])
        yield order[start : start + rows]
        start += rows


def padded_forward(
    model: PreTrainedModel, plan: TreePlan, logprobs: bool, temperature: float, row_by_row: bool
) -> tuple[States, Logprobs | None]:
    rows = [plan.input_ids[plan.index(plan.tokens(path))] for path in plan.paths]
    segments = [[len(plan.spans[node]) for node in path] for path in plan.paths]
    hidden: list[Tensor] = []
    tokens: list[Tensor] = []
    for batch in [[row] for row in rows] if row_by_row else [rows]:
        mask = pad_sequence([torch.ones_like(row) for row in batch], batch_first=True)
        inputs = {"input_ids": pad_sequence(batch, batch_first=True), "attention_mask": mask}
        output = model(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=int(not logprobs))
        if logprobs:
            prompts = plan.index([lengths[0] for lengths in segments[len(hidden) :][: len(batch)]])
            wanted = (mask.bool() & (torch.arange(mask.shape[1], device=plan.device) >= prompts[:, None]))[
                :, 1:
            ]
            distribution = (output.logits[:, :-1][wanted].float() / temperature).log_softmax(-1)
            tokens.append(distribution.gather(1, inputs["input_ids"][:, 1:][wanted][:, None])[:, 0])
        hidden.append(output.hidden_states[-1][mask.bool()])

    stops = iter(accumulate(length for lengths in segments for length in lengths))
    ends = [stop - 1 for lengths in segments for stop in [next(stops) for _ in lengths][1:]]
    states = States(torch.cat(hidden), plan.index(ends), [lengths[1:] for lengths in segments])
    if not logprobs:
        return states, None
    chosen = torch.cat(tokens)
    owners = torch.repeat_interleave(plan.index([length for steps in states.lengths for length in steps]))
    return states, Logprobs(chosen, chosen.new_zeros(len(ends)).index_add(0, owners, chosen))
