"""A model that is too large for one GPU has its blocks on several, which take turns."""

import logging
import os
from bisect import bisect
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from prm.errors import InputError
from prm.model.families import blocks_of

log = logging.getLogger(__name__)

# Of a GPU's free memory. The rest is for the cache and a batch.
WEIGHTS_SHARE = 0.85


def free_bytes(device: torch.device) -> int:
    """A CPU's is all of its memory, since the system lends out whatever is free."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def devices_for(model: nn.Module, device: torch.device, named: str | None) -> list[torch.device]:
    """This one, or all visible GPUs if the model needs more and no single one was `named`."""
    if device.type != "cuda" or (size := _bytes(model)) <= WEIGHTS_SHARE * free_bytes(device):
        return [device]
    others = range(torch.cuda.device_count()) if named in (None, "cuda") else ()
    devices = [device, *(torch.device("cuda", number) for number in others if number != device.index)]
    if size > (free := sum(map(free_bytes, devices))):
        raise InputError(
            f"The model's weights take {size / 2**30:.1f} GiB, but only {free / 2**30:.1f} GiB are free on "
            f"{', '.join(map(str, devices))}. Give it more GPUs. In a service, raise serve.gpus."
        )
    return devices


def spread(model: nn.Module, devices: Sequence[torch.device]) -> None:
    """By their free memory. All that is no block stays on the first device, as do inputs and outputs."""
    if not devices[1:]:
        model.to(devices[0])
        return
    blocks = blocks_of(model)
    sizes, total, inner = list(map(_bytes, blocks)), _bytes(model), {*blocks.modules()}
    for module in model.modules():
        if module not in inner:
            module._apply(lambda tensor: tensor.to(devices[0]), recurse=False)
    room = list(accumulate(map(free_bytes, devices)))
    for block, size, end in zip(blocks, sizes, accumulate(sizes), strict=True):
        device = devices[bisect(room, room[-1] * (total - sum(sizes) + end - size // 2) // total)]
        block.to(device).register_forward_pre_hook(partial(_inputs_to, device), with_kwargs=True)
    blocks[-1].register_forward_hook(partial(_output_to, devices[0]))
    log.warning("The model is spread over %s.", ", ".join(map(str, devices)))


def _bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _inputs_to(device: torch.device, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))


def _output_to(device: torch.device, _: nn.Module, __: Any, output: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), output)
