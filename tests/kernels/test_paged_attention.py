import random
from itertools import chain

import pytest
import torch

from prm_kernels import SlotTable
from prm_kernels.attention import paged_torch


def random_case(seed, decoding, heads=6, kv_heads=2, dim=8, dtype=torch.float32):
    """Scattered slots, among unwritten ones that would spoil any output that read them."""
    rng, runs, shared = random.Random(seed), [], []
    torch.manual_seed(seed)
    free = torch.randperm(2000).tolist()

    def take(count):
        return [free.pop() for _ in range(count)]

    for _ in range(rng.randint(1, 4)):
        prefix, count = take(rng.choice([1, 5, 70] if decoding else [0, 5, 70])), rng.randint(1, 3)
        shared.append((count, len(prefix)))
        for own in (take(rng.choice([1, 2, 9, 30, 75])) for _ in range(count)):
            runs.append((1 if decoding else len(own), prefix + own))
    memory = torch.randn(2000, 2, kv_heads, dim).index_fill(0, torch.tensor(free), torch.nan)
    queries, slots = zip(*runs, strict=True)
    tables = (
        torch.tensor([*chain(*slots)], dtype=torch.int32),
        torch.tensor(queries),
        torch.tensor([*map(len, slots)]),
    )
    query = torch.randn(sum(queries), heads, dim)
    return query.to(dtype), memory.to(dtype), (*tables, shared if decoding else ()), 0.3


def one_query_at_a_time(query, memory, tables, scale, window=None, sinks=None):
    slots, queries, keys, _ = tables
    runs = zip(slots.split(keys.tolist()), queries.tolist(), strict=True)
    seen = [run[: len(run) - later] for run, count in runs for later in reversed(range(count))]
    outputs = []
    for q, own in zip(query.double(), seen, strict=True):
        k, v = (
            memory[own[-(window or 0) :]].double().repeat_interleave(len(q) // memory.shape[2], 2).unbind(1)
        )
        scores = scale * (k * q).sum(-1)
        weights = (scores if sinks is None else torch.cat([scores, sinks[None]])).softmax(0)[: len(v)]
        outputs.append((weights[..., None] * v).sum(0))
    return torch.stack(outputs)


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_the_twin_equals_one_query_at_a_time(seed, decoding, run_twin, monkeypatch):
    monkeypatch.setattr(paged_torch, "WORTH_SHARING", 2**30 * (seed % 3 == 0) + 1)
    if seed % 2:
        monkeypatch.setattr(paged_torch, "TILE_QUERIES", 7)
        monkeypatch.setattr(paged_torch, "BLOCK_PAIRS", 50 * seed)
    case = random_case(seed, decoding)
    torch.testing.assert_close(
        run_twin("paged_attention", case).double(), one_query_at_a_time(*case), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [
        (6, 2, 8, torch.float32),
        (2, 2, 80, torch.float32),
        (7, 1, 32, torch.float16),
        (20, 1, 24, torch.bfloat16),
    ],
)
def test_the_kernel_equals_one_query_at_a_time(heads, kv_heads, dim, dtype, decoding, run_triton):
    case = random_case(heads, decoding, heads, kv_heads, dim, dtype)
    output = run_triton("paged_attention", case)
    assert output.dtype == dtype
    tolerance = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(output.double(), one_query_at_a_time(*case), atol=tolerance, rtol=0)


@pytest.mark.parametrize("backend", ["run_twin", "run_triton"])
@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(("window", "sink"), [(1, False), (7, False), (72, True), (None, True)])
def test_windows_and_sinks(window, sink, decoding, backend, request, monkeypatch):
    monkeypatch.setattr(paged_torch, "WORTH_SHARING", 1)
    case = *random_case(2, decoding, heads=2, kv_heads=1), window, torch.tensor([3.0, -1.0]) if sink else None
    output = request.getfixturevalue(backend)("paged_attention", case)
    torch.testing.assert_close(output.double(), one_query_at_a_time(*case), atol=1e-5, rtol=0)


@pytest.mark.parametrize("backend", ["run_twin", "run_triton"])
def test_large_scores_are_not_rounded_to_bf16(backend, request):
    """Qwen2's are near 1,000, where bf16's steps are 4 apart."""
    query, memory, *rest = random_case(1, decoding=True, dtype=torch.bfloat16)
    query[..., 0], memory[:, 0, :, 0] = 64, 64
    output = request.getfixturevalue(backend)("paged_attention", (query, memory, *rest))
    torch.testing.assert_close(output.double(), one_query_at_a_time(query, memory, *rest), atol=0.03, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_a_table_s_parts_see_what_the_whole_does(seed):
    def seen(table):
        return [table.slots[start : start + keys].tolist() for _, _, start, keys in table.tiles(1).tolist()]

    table = SlotTable(*random_case(seed, decoding=False)[2])
    whole = seen(table)
    start, stop = sorted(random.Random(seed).sample(range(len(whole) + 1), 2))
    assert seen(table.part(start, stop)) == whole[start:stop]
    assert table.own_slots().tolist() == [slots[-1] for slots in whole]
