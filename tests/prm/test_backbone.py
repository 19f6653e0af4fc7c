import copy
from itertools import accumulate

import pytest
import torch
from transformers import AutoModelForCausalLM

from prm.model import backbone as backbone_module
from prm.model.backbone import Backbone
from prm.model.cache import PagedCache, last_states, logprob_sums
from prm.model.families import FAMILIES
from prm_kernels import TreePlan, step_scores


def longrope(limit):
    factors = {"factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    return {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": limit, **factors}


TREES = [
    *((model_type, {}) for model_type in sorted(FAMILIES)),
    ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0}),
    ("gemma3_text", {"final_logit_softcapping": 2.0, "layer_types": ["sliding_attention", "full_attention"]}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    # These have no entry.
    *((model_type, {}) for model_type in ("qwen3_moe", "gpt_oss", "olmo", "olmoe", "phi", "cohere")),
    ("mistral", {"sliding_window": 4}),
    ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    ("llama", {"sliding_window": 4}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ("phi3", {"rope_parameters": longrope(500), "original_max_position_embeddings": 500}),
]
PADDED = [
    ("llama", {"rope_parameters": longrope(6)}),
    ("qwen3_5", {}),
    ("qwen3_next", {}),
    ("gemma2", {}),
    ("bloom", {}),
]


def one_at_a_time(model, traces, temperature=1.0):
    """Plain transformers: each step's last state, each token's log-probability and each step's."""
    states, tokens, steps = [], [], []
    for trace in traces:
        ids = torch.tensor([token for segment in trace for token in segment], device=model.device)
        output = model(ids[None], output_hidden_states=True)
        logprobs = (output.logits[0, :-1] / temperature).log_softmax(-1)
        tokens.append(logprobs.gather(1, ids[1:, None])[len(trace[0]) - 1 :, 0])
        steps += [part.sum() for part in tokens[-1].split([len(segment) for segment in trace[1:]])]
        states += [output.hidden_states[-1][0, stop - 1] for stop in accumulate(map(len, trace))][1:]
    return torch.stack(states), torch.cat(tokens), torch.stack(steps)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("model_type", "changes"), TREES + PADDED)
def test_scores_and_gradients_equal_one_trace_at_a_time(
    model_type, changes, seed, small_model, random_traces, caplog
):
    plain = small_model(model_type, **changes)
    backbone = Backbone(copy.deepcopy(plain))
    traces = random_traces(seed, fewest_segments=2)
    plan = TreePlan(traces, plain.device)
    weight, bias = torch.randn(32, device=plain.device) / 6, torch.ones(1, device=plain.device)
    states, logprobs = backbone(plan, logprobs=True, temperature=0.7)
    scores = step_scores(
        states.hidden, states.ends, plan.offsets(map(len, states.lengths)), weight, bias
    ).scores
    tree = (model_type, changes) in TREES
    assert backbone.takes_tree(plan.longest) == tree and backbone.fuses
    assert ("padded batches" in caplog.text) != tree

    hidden, tokens, steps = one_at_a_time(plain, traces, temperature=0.7)
    expected = hidden, (hidden @ weight + bias).sigmoid(), tokens, steps
    actual = states.hidden[states.ends], scores, logprobs.tokens, logprobs.steps
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    upstream = [torch.randn_like(output) / len(tokens) for output in expected]
    ours = torch.autograd.grad(actual, list(backbone.parameters()), upstream, materialize_grads=True)
    theirs = torch.autograd.grad(expected, list(plain.parameters()), upstream, materialize_grads=True)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("capacity", "logprobs"), [(0, True), (30_000, False), (2**30, True)])
@pytest.mark.parametrize(("model_type", "changes"), TREES)
def test_a_cache_of_any_size_changes_nothing(
    model_type, changes, capacity, logprobs, small_model, random_traces, monkeypatch
):
    monkeypatch.setattr("prm.model.cache.PAGE_TOKENS", 3)
    monkeypatch.setattr("prm.model.pool.FIRST_CPU_BYTES", 0)
    monkeypatch.setattr(backbone_module, "CPU_PASS_TOKENS", 17)
    monkeypatch.setattr(backbone_module, "CPU_PASS_VALUES", 0)
    plain = small_model(model_type, **changes)
    cache = PagedCache(Backbone(copy.deepcopy(plain)), logprobs=logprobs)
    cache.capacity = capacity
    traces = random_traces(len(model_type), fewest_segments=2)
    for call in ([trace[:2] for trace in traces[::2]], traces[1:], traces):
        readings = sorted((r for batch in cache.read(call, budget=60) for r in batch), key=lambda r: r.number)
        read = [pages for reading in readings for pages in reading.segments[1:]]
        hidden, _, steps = one_at_a_time(plain, call)
        torch.testing.assert_close(last_states([pages[-1] for pages in read]), hidden, atol=1e-4, rtol=1e-4)
        if logprobs:
            torch.testing.assert_close(logprob_sums(read), steps, atol=1e-4, rtol=1e-4)
        assert cache.size <= capacity


def test_a_window_that_only_the_mask_knows_of_is_not_ignored(small_model, caplog):
    model = small_model("qwen2", sliding_window=40, use_sliding_window=True, max_window_layers=0)
    model.model.layers[1].self_attn.sliding_window = None
    assert not Backbone(model).uses_tree and "do not attend as its config says" in caplog.text


def test_layers_that_share_a_number_would_share_their_keys(small_model):
    (model := small_model("olmo")).model.layers[1].self_attn.layer_idx = 0
    assert not Backbone(model).uses_tree


def test_logits_that_the_config_does_not_explain_are_the_model_s_own(small_model, device):
    model, traces = small_model(), [[(1, 2), (3, 4)]]
    model.lm_head.register_forward_hook(lambda *call: 3 * call[2])
    _, logprobs = (backbone := Backbone(model))(TreePlan(traces, device), logprobs=True)
    assert not backbone.fuses and not backbone.uses_tree
    torch.testing.assert_close(logprobs.tokens, one_at_a_time(model, traces)[1])


def test_the_padded_path_keeps_the_budget_too(small_model):
    traces = [[(1,) * 20, (2,) * length] for length in (1, 30, 2, 3, 29)]
    assert list(Backbone(small_model("bloom")).batches(traces, 100)) == [[1, 4], [3, 2, 0]]


@pytest.mark.parametrize("attention", ["tree_attention", "paged_attention"])
def test_the_probe_catches_a_wrong_tree(attention, small_model, monkeypatch, caplog):
    monkeypatch.setattr(backbone_module, attention, lambda query, *_, **__: query)
    assert not Backbone(small_model()).uses_tree
    assert "did not reproduce" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_real_model_passes_the_probe_in_half_precision(dtype, hub, device, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype).to(
        device
    )
    assert Backbone(model).uses_tree
    monkeypatch.setattr(backbone_module, "paged_attention", lambda query, *_, **__: query)
    assert not Backbone(model).uses_tree


def test_tree_attention_without_a_plan_raises(small_model, device):
    backbone = Backbone(small_model())
    backbone(TreePlan([[(1,), (2,)]], device))
    with pytest.raises(RuntimeError, match="without a plan"):
        backbone.model(torch.tensor([[1, 2]], device=device))
