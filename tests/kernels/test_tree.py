import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from prm_kernels import TreePlan, attention, pack, tree_attention


def random_traces(seed):
    """Few distinct segments, so that traces share prefixes, repeat, and end inside one another."""
    rng = random.Random(seed)
    pool = [tuple(rng.randrange(9) for _ in range(rng.choice([1, 2, 3, 45]))) for _ in range(3)]
    return [[rng.choice(pool) for _ in range(rng.randint(1, 5))] for _ in range(rng.randint(1, 12))]


def test_a_branch_is_predicted_by_its_parent():
    plan = TreePlan([[(5, 6), (7,), (8,)], [(5, 6), (9, 7)]])
    assert plan.input_ids.tolist() == [5, 6, 7, 8, 9, 7]
    assert plan.position_ids.tolist() == [0, 1, 2, 3, 2, 3]
    assert plan.predecessors == [-1, 0, 1, 2, 1, 4]
    assert [(run.ancestors, run.start, run.stop) for run in plan.runs] == [([], 0, 4), ([0, 1], 4, 6)]


@pytest.mark.parametrize("seed", range(30))
def test_every_trace_reads_back_and_nothing_is_stored_twice(seed):
    traces = random_traces(seed)
    plan = TreePlan(traces)
    for trace, path in zip(traces, plan.paths, strict=True):
        tokens = plan.tokens(path)
        assert plan.input_ids[tokens].tolist() == [token for segment in trace for token in segment]
        assert plan.position_ids[tokens].tolist() == list(range(len(tokens)))
        assert [plan.predecessors[token] for token in tokens] == [-1, *tokens[:-1]]
    prefixes = {tuple(trace[: i + 1]) for trace in traces for i in range(len(trace))}
    assert len(plan) == sum(len(prefix[-1]) for prefix in prefixes)


@pytest.mark.parametrize("traces", [[], [[]], [[(1,), ()]]])
def test_empty_input_is_refused(traces):
    with pytest.raises(ValueError, match="at least one"):
        TreePlan(traces)


@pytest.mark.parametrize("seed", range(30))
def test_packing_keeps_every_trace_and_the_budget(seed):
    traces = random_traces(seed)
    groups = pack(traces, budget=50)
    assert sorted(number for group in groups for number in group) == list(range(len(traces)))
    for group in groups:
        longest = max(sum(map(len, traces[number])) for number in group)
        assert len(TreePlan([traces[number] for number in group])) <= max(50, longest)


def test_packing_brings_relatives_together():
    a, b = (1,) * 8, (2,) * 8
    assert pack([[a, (3,)], [b, (3,)], [a, (4,)], [b, (4,)]], budget=10) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("tight_bounds", [False, True])
def test_attention_equals_a_dense_ancestor_mask(seed, tight_bounds, monkeypatch):
    if tight_bounds:
        monkeypatch.setattr(attention, "MAX_RUN_QUERIES", 7)
        monkeypatch.setattr(attention, "MAX_CHUNK_KEYS", 60)
        monkeypatch.setattr(attention, "MAX_SAVED_KEYS_RATIO", 0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plan = TreePlan(random_traces(seed), device)
    torch.manual_seed(seed)
    inputs = [torch.randn(len(plan), heads, 8, device=device, requires_grad=True) for heads in (4, 2, 2)]
    visible = torch.zeros(len(plan), len(plan), dtype=torch.bool, device=device)
    for path in plan.paths:
        tokens = plan.tokens(path)
        for position, token in enumerate(tokens):
            visible[token, tokens[: position + 1]] = True

    dense = [states.transpose(0, 1) for states in inputs]
    expected = scaled_dot_product_attention(*dense, visible, scale=0.3, enable_gqa=True).transpose(0, 1)
    actual = tree_attention(*inputs, plan, scale=0.3)

    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    upstream = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-5)
