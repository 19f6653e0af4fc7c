"""Every attention path against a dense mask. Without a GPU, the two variable-length libraries are played by
their documented contracts, which checks the indices and arguments that they would get."""

import inspect
import random
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen as torch_varlen
from torch.nn.functional import scaled_dot_product_attention

from prm_kernels import TreePlan, attention, attention_path, tree_attention, trials
from prm_kernels.attention import chunks, sdpa, varlen


def contract(q, k, v, query_offsets, key_offsets, most_queries, most_keys, scale, reach):
    assert reach[1] == 0
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert len(query_offsets) == len(key_offsets)
    for offsets, most, states in ((query_offsets, most_queries, q), (key_offsets, most_keys, k)):
        assert offsets.dtype == torch.int32 and type(most) is int
        assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(states), most)
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        bottom_right = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a))
        states = [part.float().transpose(0, 1) for part in (q[a:b], k[c:d], v[c:d])]
        mask = bottom_right if reach[0] < 0 else bottom_right.triu((d - c) - (b - a) - reach[0])
        outputs.append(scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1).to(q.dtype)


def flash_attn_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)
):  # fmt: skip
    assert dropout_p == 0 and causal
    return contract(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window_size
    )


def torch_2_11(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
    assert query.shape[1] == key.shape[1]
    return contract(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window_size)


def torch_2_12(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False
):
    assert enable_gqa or query.shape[1] == key.shape[1]
    return contract(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window_size)


@pytest.fixture(params=["sdpa", "flash-attn", "torch 2.11", "torch 2.12", "this GPU"])
def path(request, monkeypatch, device):
    """The device, dtype and tolerance with which the path is taken."""
    if request.param == "sdpa":
        return device, torch.float32, 2e-5
    if request.param == "this GPU":
        if not varlen.runs_on(device):
            pytest.skip("needs a GPU with variable-length attention")
        return device, torch.float16, 1e-2
    monkeypatch.setattr(varlen, "runs_on", lambda _: True)
    monkeypatch.setattr(varlen, "flash_attn", lambda: flash_attn_2 if request.param == "flash-attn" else None)
    monkeypatch.setattr(torch_varlen, "varlen_attn", torch_2_11 if "2.11" in request.param else torch_2_12)
    trials.passes.cache_clear()
    request.addfinalizer(trials.passes.cache_clear)
    assert attention_path(torch.device("cpu"), torch.float16, 8) != "sdpa"
    return torch.device("cpu"), torch.float16, 1e-2


@pytest.mark.parametrize("seed", range(16))
def test_attention_equals_a_dense_ancestor_mask(seed, path, random_traces, monkeypatch):
    window, sink = [None, None, None, None, 1, 5, 47, 100][seed % 8], seed >= 8
    if seed % 2:
        monkeypatch.setattr(sdpa, "MAX_MASKED_QUERIES", 7)
        monkeypatch.setattr(sdpa, "MIN_CAUSAL_QUERIES", 2)
        monkeypatch.setattr(chunks, "MAX_CHUNK_KEYS", 60)
        monkeypatch.setattr(attention, "MAX_SAVED_KEYS_RATIO", 0)
    device, dtype, tolerance = path
    traces = [*random_traces(seed), [(1,) * 70, (2,) * 80], [(1,) * 70, (3,) * 90]]
    # Segments down to a depth that depends on the prompt are known, but never the last trace's step.
    known = [seed % 3 and random.Random(str(trace[0])).randint(0, 3) for trace in traces[:-2]] + [
        seed % 3 // 2
    ] * 2
    plan = TreePlan(traces, device, known)
    torch.manual_seed(seed)
    shapes = (len(plan), 4, 8), (plan.keys, 2, 8), (plan.keys, 2, 8), (4,)
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    visible = torch.zeros(plan.keys, plan.keys, dtype=torch.bool, device=device)
    for nodes in plan.paths:
        tokens = plan.tokens(nodes)
        for position, token in enumerate(tokens):
            visible[token, tokens[: position + 1][-(window or 0) :]] = True

    q, k, v = (one.float().repeat_interleave(4 // one.shape[1], 1).transpose(0, 1) for one in inputs[:3])
    scores = (0.3 * q @ k.mT).where(visible[: len(plan)], -torch.inf)
    sinks = inputs[3].float()[:, None, None].expand(4, len(plan), int(sink))
    expected = (torch.cat([scores, sinks], 2).softmax(2)[..., : plan.keys] @ v).transpose(0, 1).to(dtype)
    actual = tree_attention(*inputs[:3], plan, scale=0.3, window=window, sinks=inputs[3] if sink else None)

    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    upstream = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, inputs[: 3 + sink], upstream) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


def test_the_installed_torch_accepts_the_call(monkeypatch):
    """On meta tensors the real function checks its arguments and gives shapes, forward and backward."""
    plan = TreePlan([[(1, 2), (3,)], [(1, 2), (4, 5)]], "meta")
    inputs = [
        torch.empty(5, n, 8, device="meta", dtype=torch.bfloat16, requires_grad=True) for n in (4, 2, 2)
    ]
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    gradients = torch.autograd.grad(
        tree_attention(*inputs, plan, window=2, path="torch-varlen").sum(), inputs
    )
    assert [gradient.shape for gradient in gradients] == [states.shape for states in inputs]
    assert set(inspect.signature(torch_2_11).parameters) <= set(
        inspect.signature(torch_varlen.varlen_attn).parameters
    )


@pytest.mark.parametrize(
    ("gpu", "installed", "dtype", "head_size", "expected"),
    [
        (True, True, torch.bfloat16, 128, "flash-attn"),
        (True, False, torch.float16, 64, "torch-varlen"),
        (True, True, torch.float32, 64, "sdpa"),
        (True, True, torch.bfloat16, 12, "sdpa"),
        (True, True, torch.bfloat16, 512, "sdpa"),
        (False, True, torch.bfloat16, 64, "sdpa"),
    ],
)
def test_the_choice_of_path(gpu, installed, dtype, head_size, expected, monkeypatch):
    monkeypatch.setattr(varlen, "runs_on", lambda _: gpu)
    monkeypatch.setattr(varlen, "flash_attn", varlen.flash_attn.__wrapped__)
    module = SimpleNamespace(flash_attn_varlen_func=flash_attn_2) if installed else None
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(attention, "passes", lambda *_: True)
    assert attention_path(torch.device("cuda"), dtype, head_size) == expected


def no_kernel(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")


def top_left(q, k, v, *rest, **options):
    return flash_attn_2(q, k.flip(0), v.flip(0), *rest, **options)


@pytest.mark.parametrize(
    ("flash", "torch_s", "expected", "cause"),
    [
        (no_kernel, torch_2_12, "torch-varlen", "no kernel image"),
        (top_left, torch_2_12, "torch-varlen", "a relative error of"),
        (no_kernel, no_kernel, "sdpa", "torch-varlen failed its trial"),
    ],
)
def test_the_next_path_serves_where_one_fails_its_trial(flash, torch_s, expected, cause, monkeypatch, caplog):
    monkeypatch.setattr(varlen, "runs_on", lambda _: True)
    monkeypatch.setattr(varlen, "flash_attn", lambda: flash)
    monkeypatch.setattr(torch_varlen, "varlen_attn", torch_s)
    monkeypatch.setattr(attention, "passes", trials.passes.__wrapped__)
    with torch.inference_mode():
        assert attention_path(torch.device("cpu"), torch.float16, 16) == expected
    assert cause in caplog.text


def test_states_that_do_not_fit_the_plan_are_refused():
    states = torch.zeros(1, 2, 8)
    with pytest.raises(ValueError, match="1 queries and 3 keys"):
        tree_attention(states, states, states, TreePlan([[(1, 2), (3,)]], known=[1]))
