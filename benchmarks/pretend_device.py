"""Devices that hold CPU values, refuse to mix them with another's, and count what a GPU would be asked.

Importing it registers them for the whole process.
"""

from collections import Counter
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
DEVICE = torch.device("pretend", 0)
aten = torch.ops.aten

# The host must see their result, or its size, before it can go on.
WAITS = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal}
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_}  # these take indices from the CPU too
FREE = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view, aten.lift_fresh}
FUSED = {aten.rms_norm, aten._fused_rms_norm, aten.scaled_dot_product_attention}  # one kernel on a GPU


class Pretend(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values: Tensor, device: torch.device = DEVICE) -> "Pretend":
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(cls, values.shape, device=device, **layout)
        tensor.held = values
        return tensor

    def tolist(self) -> list:
        return self.cpu().tolist()

    def data_ptr(self) -> int:
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise RuntimeError(f"{function} was called outside `Counting`")


class Counting(TorchDispatchMode):
    """`operators` counts by name all that is not a view or an allocation; `waits`, the host's syncs."""

    def __init__(self) -> None:
        super().__init__()
        self.operators, self.waits = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), function.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        ours, target = any(isinstance(tensor, Pretend) for tensor in tensors), kwargs.get("device")
        if not ours and (target is None or target.type != "pretend"):
            return function(*args, **kwargs)
        if kind not in FUSED:
            with self:  # inference mode hands over composite operators whole
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        places = {t.device for t in tensors if isinstance(t, Pretend) or (t.dim() and kind not in INDEXING)}
        if len(places) > 1 and kind not in COPIES:
            raise RuntimeError(f"{function} got tensors on two devices")
        to_host = (target is not None and target.type == "cpu") or (
            kind is aten.copy_ and type(args[0]) is Tensor
        )
        by_mask = kind in INDEXING and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        unsized = kind is aten.repeat_interleave and kwargs.get("output_size") is None
        self.waits += to_host or by_mask or unsized or kind in WAITS
        if not (function.is_view or kind in FREE):
            self.operators[kind.__name__] += 1
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        args_held, kwargs = tree_map(
            lambda one: one.held if isinstance(one, Pretend) else one, (args, kwargs)
        )
        result = function(*args_held, **kwargs)
        if function._schema.is_mutable and args and result is args_held[0]:
            return args[0]
        if to_host:
            return result
        device = target or next(tensor.device for tensor in tensors if isinstance(tensor, Pretend))
        return tree_map_only(Tensor, partial(self.made, torch.device("pretend", device.index or 0)), result)

    def made(self, device: torch.device, values: Tensor) -> Pretend:
        return Pretend(values, device)


def move(model: torch.nn.Module) -> None:
    """In place. Tied weights stay tied."""
    moved = {}
    for module in model.modules():
        for name, one in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if id(one) not in moved:
                new = Pretend(one.detach())
                moved[id(one)] = (
                    one,
                    torch.nn.Parameter(new, False) if isinstance(one, torch.nn.Parameter) else new,
                )
            setattr(module, name, moved[id(one)][1])
