"""Reading weights that ZeRO-3 has shared out among the ranks. Other weights pass through."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from prm.model.families import blocks_of

# Makes these weights readable within its block.
Whole = Callable[[Iterable[Tensor]], AbstractContextManager[Any]]


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "ds_id")


def size_of(weight: Tensor) -> int:
    return int(getattr(weight, "ds_numel", weight.numel()))


def whole(weights: Iterable[Tensor], written_by: int | None = None) -> AbstractContextManager[Any]:
    """Every rank must enter it. What the rank `written_by` puts into them is kept."""
    sharded = list(filter(is_sharded, weights))
    return sys.modules["deepspeed"].zero.GatheredParameters(sharded, written_by) if sharded else nullcontext()


@contextmanager
def running(model: nn.Module) -> Iterator[None]:
    """Lets a model run before DeepSpeed's engine has it. Only one of its blocks is whole at a time."""
    blocks = blocks_of(model) if any(map(is_sharded, model.parameters())) else nn.ModuleList()
    inner = {*blocks.parameters()}
    with ExitStack() as stack, ExitStack() as current:

        def enter(block: nn.Module, _: object) -> None:
            current.close()
            current.enter_context(whole(block.parameters()))

        stack.enter_context(whole(weight for weight in model.parameters() if weight not in inner))
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(enter))
        yield
