import gc
import threading
import weakref
from itertools import count

import pytest
import torch

from prm.model.backbone import Backbone
from prm.model.cache import PagedCache, last_states
from prm.model.pool import Pool

A, B, C = ([(token,) * 3, (4,) * 3] for token in (1, 2, 3))


@pytest.fixture
def cache(small_model):
    return PagedCache(Backbone(small_model()), megabytes=1024)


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
    assert [cost(cache, trace) for trace in ([(5,) * 64, (6,)], A)] == [65, 0]


def test_a_growing_segment_and_prompts_that_begin_alike_reuse_whole_pages(cache):
    traces = [A[0], (4,) * 150], [A[0], (4,) * 200], [(5,) * 70], [(5,) * 69 + (6,)]
    assert [cost(cache, trace) for trace in traces] == [153, 200 - 128, 70, 6]


def test_the_size_covers_the_memory_that_pages_hold(cache, random_traces):
    pages = {page for one in read(cache, *random_traces(0)) for pages in one.segments for page in pages}
    slots = [slot for page in pages for slot in page.tokens.numbers]
    assert len(set(slots)) == len(slots) == sum(map(len, pages))
    assert len(slots) * 2 * 2 * 2 * 8 * 4 + len(pages) * 32 * 4 < cache.size


def test_slots_are_reused_but_never_while_a_reading_holds_them(cache):
    (held,) = read(cache, A)
    before, cache.capacity = last_states(held.segments[1]), cache.size
    for token in range(5, 12):
        highest = max(read(cache, [(token,) * 3, (4,) * 3])[0].segments[1][0].tokens.numbers)
    assert cost(cache, A) == 6 and highest < 18
    assert torch.equal(last_states(held.segments[1]), before)


@pytest.mark.parametrize("empty", ["clear", "forget"])
def test_what_was_begun_before_the_cache_was_emptied_is_not_kept(cache, empty):
    with cache.backbone.model.get_input_embeddings().register_forward_hook(
        lambda *_: getattr(cache, empty)()
    ):
        read(cache, A)
    assert (cache.size, cost(cache, A)) == (0, 6)


def test_on_a_gpu_the_size_comes_from_free_memory(cache, monkeypatch):
    monkeypatch.setattr(type(cache.backbone.model), "device", torch.device("cuda"))
    monkeypatch.setattr(cache.backbone, "parameters", lambda: [cache.backbone.model])
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (50 * 2**30, 80 * 2**30))
    caches = [PagedCache(cache.backbone, size) for size in (None, 3)]
    assert [one.capacity for one in caches] == [10 * 2**30, 3 * 2**20]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5 * 2**30, 80 * 2**30))
    for one in caches:
        one.clear()
    assert [one.capacity for one in caches] == [2**30, 3 * 2**20]


def test_a_call_that_runs_out_of_memory_does_not_fail_later_ones(cache, monkeypatch):
    larger = Pool._larger

    def limited(pool, like):
        if pool._slots > 100:
            raise torch.OutOfMemoryError
        return larger(pool, like)

    monkeypatch.setattr(Pool, "_larger", limited)
    with pytest.raises(torch.OutOfMemoryError):
        read(cache, [(5,) * 200])
    assert cost(cache, A) == 6


def test_another_thread_cannot_evict_a_prefix_between_two_relatives(cache, monkeypatch):
    read(cache, A)
    find, calls, other = cache._find, count(), threading.Thread(target=cache.clear)

    def interrupted(trace):
        if next(calls) == 3:  # the second relative's, as they are packed
            other.start()
            other.join(0.2)
        return find(trace)

    monkeypatch.setattr(cache, "_find", interrupted)
    assert len(read(cache, [A[0], (5,)], [A[0], (6,)])) == 2
    other.join()


def test_clearing_frees_at_once(cache):
    memory = weakref.ref(read(cache, A)[0].segments[0][0].tokens.pool.tensors[0])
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
    torch.optim.AdamW(model.parameters(), foreach=True).step()


@pytest.mark.parametrize(
    "change",
    [
        one_value,
        optimiser_step,
        lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True),
        lambda model: model.to(torch.bfloat16),
    ],
)
def test_new_weights_drop_everything(change, cache):
    read(cache, A)
    change(cache.backbone.model)
    assert [cost(cache, A), cost(cache, A)] == [6, 0]


def test_a_dropped_trace_is_computed_again(cache):
    read(cache, A, B)
    cache.drop(A)
    assert [cost(cache, trace) for trace in (A, B)] == [6, 0]
