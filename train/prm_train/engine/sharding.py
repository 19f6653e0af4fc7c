"""Under ZeRO-3 no rank holds the whole model: it is shared out as it loads, and gathered in parts to save."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from prm.model.precision import PRECISIONS
from prm.model.shards import Whole, whole
from prm_train.config import EngineConfig
from prm_train.engine.deepspeed_json import deepspeed_json
from prm_train.engine.ranks import highest, join_ranks, on_first_rank


@contextmanager
def loading_shards(config: EngineConfig, dtype: torch.dtype) -> Iterator[None]:
    """Under ZeRO-3, a model that transformers loads in this block is shared out. Every rank must enter it."""
    if config.zero != 3:
        yield
        return
    join_ranks()
    highest(0)  # a node may have had to download the weights
    asked = HfDeepSpeedConfig(deepspeed_json(config, PRECISIONS[dtype], 1))  # it holds while this name does
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del asked


def on_first_rank_reading(weights: Sequence[Tensor], work: Callable[[Whole], None]) -> None:
    """Rank 0 works, and the others help to gather each part of `weights` that it asks for."""
    numbers = {weight: number for number, weight in enumerate(weights)}

    @contextmanager
    def gathered(wanted: Iterable[Tensor]) -> Iterator[None]:
        part = [numbers[weight] for weight in wanted if weight in numbers]
        with whole(weights[number] for number in on_first_rank(lambda: part)):
            yield

    if torch.distributed.get_rank() == 0:
        # Its end, or its error, reaches the others in place of one more part.
        return on_first_rank(lambda: work(gathered))
    while (part := on_first_rank(list[int])) is not None:
        with whole(weights[number] for number in part):
            pass
