"""The plain path, for models that cannot take a prefix tree: every trace is a row of a padded batch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from prm.model.states import Logprobs, States
from prm_kernels import Segments, StepLogprobs, TreePlan

# `step_logprobs` with the model's own head: states, positions, targets, offsets and temperature.
Fused = Callable[[Tensor, Tensor, Tensor, Tensor, float], StepLogprobs]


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
    model: PreTrainedModel,
    plan: TreePlan,
    logprobs: bool,
    temperature: float,
    row_by_row: bool,
    fused: Fused | None,
) -> tuple[States, Logprobs | None]:
    """Without `fused`, log-probabilities come from the model's own logits, all held at once."""
    rows = [plan.input_ids[plan.index(plan.tokens(path))] for path in plan.paths]
    segments = [[len(plan.spans[node]) for node in path] for path in plan.paths]
    # For each token of each row, whether it is in a step.
    scored = [
        plan.index([i in places for i in range(len(lengths))]).repeat_interleave(plan.index(lengths)) > 0
        for lengths, places in zip(segments, map(set, plan.places), strict=True)
    ]
    hidden: list[Tensor] = []
    tokens: list[Tensor] = []
    for part in [slice(i, i + 1) for i in range(len(rows))] if row_by_row else [slice(None)]:
        batch = rows[part]
        ids = pad_sequence(batch, batch_first=True)
        mask = pad_sequence([torch.ones_like(row) for row in batch], batch_first=True)
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
        if fused:
            states = model.base_model(**inputs).last_hidden_state
        else:
            output = model(**inputs, output_hidden_states=True, logits_to_keep=int(not logprobs))
            states = output.hidden_states[-1]
        if logprobs:
            in_steps = pad_sequence(scored[part], batch_first=True)
            wanted, targets = in_steps[:, 1:], ids[in_steps]
            if fused:
                positions = torch.arange(len(targets), device=plan.device)
                offsets = plan.offsets([len(targets)])
                tokens.append(fused(states[:, :-1][wanted], positions, targets, offsets, temperature).tokens)
            else:
                distribution = (output.logits[:, :-1][wanted].float() / temperature).log_softmax(-1)
                tokens.append(distribution.gather(1, targets[:, None])[:, 0])
        hidden.append(states[mask.nonzero(as_tuple=True)])

    last = (stop - 1 for stop in accumulate(chain.from_iterable(segments)))
    rows_ends = [list(islice(last, len(lengths))) for lengths in segments]
    ends = [row[place] for row, places in zip(rows_ends, plan.places, strict=True) for place in places]
    result = States(torch.cat(hidden), plan.index(ends), plan.step_lengths())
    if not logprobs:
        return result, None
    chosen = torch.cat(tokens)
    owners = torch.repeat_interleave(plan.index([length for steps in result.lengths for length in steps]))
    return result, Logprobs(chosen, chosen.new_zeros(len(ends)).index_add(0, owners, chosen))
