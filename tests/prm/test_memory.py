"""Tensor bytes are counted, so these tests are exact and quick. The benchmark measures the full sizes."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from prm.model.backbone import Backbone
from prm.model.cache import PagedCache
from prm_kernels import TreePlan
from prm_kernels.attention import chunks


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


SHAPES = {
    "candidates": lambda n: [[(1,) * 256 * n, (k // 8, k % 8) * 8] for k in range(16 * n)],
    "one trace": lambda n: [[(k % 9,) * 64 for k in range(16 * n)]],
    "a long branch": lambda n: [[(1,) * 768 * n, (2,)], [(1,) * 768 * n, (3,) * 256 * n]],
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_memory_is_linear_in_the_tokens(shape, training, small_model, device, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_KEYS", 1)  # or a small tree would sit wholly below this floor
    backbone = Backbone(small_model(max_position_embeddings=2**15))

    def peak(traces):
        backbone.zero_grad()
        with PeakBytes() as memory:
            if training:
                states, _ = backbone(TreePlan(traces, device))
                states.hidden[states.ends].sum().backward()
            else:
                list(PagedCache(backbone, 0).read(traces, budget=2**20))
        return memory.peak

    assert 2 < peak(SHAPES[shape](4)) / peak(SHAPES[shape](1)) < 4.5
