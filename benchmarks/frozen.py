"""Fitting a head on a frozen backbone. Its states are computed once, so that a fit takes seconds."""

import hashlib
import random
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from prm import Item
from prm.model.backbone import Backbone
from prm.model.cache import PagedCache, last_states, logprob_sums
from prm.model.config import HeadConfig, Template
from prm.model.encoder import Encoder
from prm.model.heads import head_class
from prm.model.heads.linear import Head
from prm.model.states import States
from prm.runtime.progress import progress

# Chosen by cross-validation on the training traces and the wordy solutions.
L2, STYLE = 0.1, 0.03


class Steps(NamedTuple):
    """Of one trace, a row for each step."""

    hidden: Tensor
    logprobs: Tensor
    lengths: Tensor


# With the trace's first error.
Example = tuple[Steps, int | None]


def read(
    backbone: Backbone, tokenizer: PreTrainedTokenizerBase, items: Sequence[Item], folder: Path
) -> list[Steps]:
    """The result is kept in `folder`, under a hash of the tokens."""
    encoder = Encoder(tokenizer, Template())
    traces = [encoder.encode(item.prompt, item.steps) for item in items]
    path = folder / f"states-{hashlib.sha256(repr(traces).encode()).hexdigest()[:12]}.pt"
    if not path.exists():
        rows = {}
        with progress("Read", len(traces)) as bar:
            for readings in PagedCache(backbone, 0, logprobs=True).read(traces, budget=2048):
                for reading in readings:
                    steps = reading.segments[1:]
                    rows[reading.number] = (
                        last_states([pages[-1] for pages in steps]),
                        logprob_sums(steps),
                        torch.tensor([sum(map(len, pages)) for pages in steps]),
                    )
                bar.advance(len(readings))
        torch.save([rows[number] for number in range(len(traces))], path)
    return [Steps(*row) for row in torch.load(path, weights_only=True)]


def merged(example: Example, rng: random.Random) -> Example:
    """The same text in longer steps, each of one to three. It needs no new states."""
    (steps, error), cuts = example, [0]
    while cuts[-1] < len(steps.hidden):
        cuts.append(min(len(steps.hidden), cuts[-1] + rng.randint(1, 3)))
    sums = (torch.stack([part[a:b].sum() for a, b in pairwise(cuts)]) for part in steps[1:])
    error = None if error is None else sum(cut <= error for cut in cuts[1:])
    return Steps(steps.hidden[[cut - 1 for cut in cuts[1:]]], *sums), error


def fit(config: HeadConfig, examples: Sequence[Example], wordy: Sequence[Steps]) -> Head:
    """Logistic regression up to each first error, with a penalty for reacting to right `wordy` steps."""
    kept = [[part[: None if error is None else error + 1] for part in steps] for steps, error in examples]
    hidden, logprobs, lengths = map(torch.cat, zip(*kept, strict=True))
    right = torch.tensor(
        [
            float(i != error)
            for (_, error), steps in zip(examples, kept, strict=True)
            for i in range(len(steps[0]))
        ]
    )
    head, mean, spread = head_class(config.kind)(config, hidden.shape[1]), hidden.mean(0), hidden.std(0)
    standard, pooled = (
        (hidden - mean) / spread,
        head.pooled(logprobs, [lengths.tolist()]) if head.needs_logprobs else 0,
    )
    styled = (torch.cat([steps.hidden for steps in wordy]) - mean) / spread
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = standard @ head.weight + head.bias + getattr(head, "logprob_scale", 0) * pooled
        value = torch.nn.functional.binary_cross_entropy_with_logits(logits, right)
        value = value + L2 * head.weight.square().sum() + STYLE * (styled @ head.weight).square().mean()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    head.requires_grad_(False)
    head.weight /= spread
    head.bias -= head.weight @ mean
    return head


def scores(head: Head, steps: Steps) -> list[float]:
    states = States(steps.hidden, torch.arange(len(steps.hidden)), [steps.lengths.tolist()])
    return head(states, steps.logprobs if head.needs_logprobs else None, "min", 1.0).scores.tolist()
