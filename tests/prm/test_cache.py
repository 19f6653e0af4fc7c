import gc
import math
import weakref

import pytest
import torch

from prm.model.backbone import Backbone
from prm.model.cache import SegmentCache

A, B, C = ([(token,) * 3, (4,) * 3] for token in (1, 2, 3))


@pytest.fixture
def cache(small_model):
    return SegmentCache(Backbone(small_model()), capacity=2**30)


def read(cache, *traces, budget=1000):
    return [reading for batch in cache.read(traces, budget) for reading in batch]


def cost(cache, *traces, budget=1000):
    """The tokens that the model really read, which must be what the cache reports."""
    seen = []
    embedding = cache.backbone.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel())):
        assert sum(reading.computed for reading in read(cache, *traces, budget=budget)) == sum(seen)
    return sum(seen)


@pytest.mark.parametrize("seed", range(10))
def test_no_token_is_computed_twice(seed, cache, random_traces):
    traces = random_traces(seed)
    prefixes = {tuple(trace[: i + 1]) for trace in traces for i in range(len(trace))}
    total = cost(cache, *traces[::2], budget=5) + cost(cache, *traces, budget=50)
    assert total == sum(len(prefix[-1]) for prefix in prefixes)
    assert cost(cache, *traces) == 0


def test_a_segment_is_found_only_after_the_same_prefix(cache):
    assert [cost(cache, trace) for trace in (A, B, A[1:], [A[0] + A[1]])] == [6, 6, 3, 6]


def test_the_least_recently_used_goes_first_and_from_its_end(cache):
    read(cache, A)
    cache.capacity = cache.size * 5 // 2  # five segments
    for trace in (B, A, C):
        read(cache, trace)
    assert [cost(cache, trace) for trace in (A, C, B)] == [0, 0, 3]


def test_calls_slightly_too_large_for_the_cache_still_mostly_hit(cache):
    traces = [[(first, second) * 20, (4,)] for first in range(4) for second in range(5)]
    read(cache, *traces)
    cache.capacity = cache.size * 9 // 10
    assert [cost(cache, *traces, budget=41) <= 3 * 41 for _ in range(4)] == [True] * 4


def test_a_trace_too_large_to_keep_pushes_nothing_out(cache):
    read(cache, A)
    cache.capacity = cache.size * 2
    assert [cost(cache, trace) for trace in ([(5,) * 100, (6,)], A)] == [101, 0]


def test_the_size_covers_the_memory_that_entries_hold(cache, random_traces):
    entries = {entry for reading in read(cache, *random_traces(0)) for entry in reading.entries}
    held = sum(part.untyped_storage().nbytes() for entry in entries for part in (entry.memory, entry.state))
    assert held == sum(entry.memory.nbytes + entry.state.nbytes for entry in entries) < cache.size


def test_clearing_frees_at_once(cache):
    memory = weakref.ref(read(cache, A)[0].entries[0].memory)
    gc.disable()
    try:
        cache.clear()
        assert memory() is None
    finally:
        gc.enable()


def one_value(model):
    with torch.no_grad():
        model.lm_head.weight[3, 1] += 1


def optimiser_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        one_value,
        optimiser_step,
        lambda model: model.model.layers[1].mlp.up_proj.weight.data.mul_(1.01),
        lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True),
        lambda model: model.to(torch.bfloat16),
    ],
)
def test_new_weights_drop_everything(change, cache):
    read(cache, A)
    change(cache.backbone.model)
    assert [cost(cache, A), cost(cache, A)] == [6, 0]


def test_an_overflow_does_not_spoil_later_calls(cache):
    with torch.no_grad():
        cache.backbone.model.get_input_embeddings().weight[9] = math.inf
    assert read(cache, [A[0], (9,)])[0].entries[-1].state.isnan().all()
    assert read(cache, A)[0].entries[-1].state.isfinite().all()
