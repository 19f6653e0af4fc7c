"""Training's fp32 products through oneDNN, on CPUs where torch's own choice leaves half the speed unused."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from prm.model.products import LARGE, bound_onednn_caches
from prm_kernels.hardware import mkl_is_held_back, onednn_product

_MM, _ADDMM = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


def fastest_products(model: PreTrainedModel) -> Callable[[], AbstractContextManager[Any]]:
    """A context for the forward and backward passes."""
    large = model.config.get_text_config().hidden_size ** 2 > LARGE
    if model.device.type != "cpu" or not large:
        return nullcontext
    bound_onednn_caches()  # bf16 goes there by itself
    return ThroughOneDNN if mkl_is_held_back() and model.dtype == torch.float32 else nullcontext


class ThroughOneDNN(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (_MM, _ADDMM) and not kwargs:
            *bias, left, right = args
            large = left.numel() and right.numel() >= LARGE
            if large and left.dtype == torch.float32 and all(one.shape == right.shape[1:] for one in bias):
                return onednn_product(left, right.T, bias[0] if bias else None)
        return function(*args, **kwargs or {})
