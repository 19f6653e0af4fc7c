"""A device that holds CPU values, refuses to mix them with the CPU's, and counts what a GPU would be asked.

Importing it registers the device for the whole process.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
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
    def __new__(cls, values: Tensor) -> "Pretend":
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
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
        if kind not in FUSED:
            with self:  # inference mode hands over composite operators whole
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if not ours and target != DEVICE and str(target) != "pretend":
            return function(*args, **kwargs)
        if ours and kind not in COPIES | INDEXING and any(type(t) is Tensor and t.dim() for t in tensors):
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
        return (
            result
            if to_host
            else tree_map(lambda one: Pretend(one) if isinstance(one, Tensor) else one, result)
        )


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
