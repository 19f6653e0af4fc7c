"""Counts the bytes that tensors hold. With `fake`, floating-point tensors have real shapes and no memory."""

import weakref
from contextlib import nullcontext

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
FACTORIES = {aten.empty, aten.zeros, aten.ones, aten.full, aten.randn, aten.empty_strided}


class LiveMemory(TorchDispatchMode):
    """Indices stay real, so that a batch can be planned. A fake float reads as 1, and anything else as 0."""

    def __init__(self, fake: bool = False) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._fake = FakeTensorMode(allow_non_fake_inputs=True) if fake else None
        self._sizes: dict[int, int] = {}

    def take_peak(self) -> int:
        """Since the last call."""
        peak, self.peak = self.peak, self.now
        return peak

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, function.overloadpacket
        if kind is aten._local_scalar_dense and isinstance(args[0], FakeTensor):
            return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
        floats = (kwargs.get("dtype") or torch.float32).is_floating_point
        with self._fake if self._fake and kind in FACTORIES and floats else nullcontext():
            result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._drop, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _drop(self, key: int) -> None:
        self.now -= self._sizes.pop(key)
