import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prm.model import backbone as backbone_module
from prm.model.backbone import TREE_MODEL_TYPES, Backbone
from prm_kernels import TreePlan

TRACES = [
    [(1, 2, 3), (4, 5), (6,)],
    [(1, 2, 3), (4, 5), (7, 8, 9)],
    [(1, 2, 3), (9,)],
    [(3,), (4, 5)],
    [(1, 2, 3), (4, 5)],
]


def small_model(model_type, **changes):
    size = {"vocab_size": 12, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type in TREE_MODEL_TYPES:
        size |= {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
    config = AutoConfig.for_model(
        model_type, **size, initializer_range=0.2, bos_token_id=0, eos_token_id=0, **changes
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("model_type", "changes", "tree"),
    [
        *((model_type, {}, True) for model_type in sorted(TREE_MODEL_TYPES)),
        ("mistral", {"sliding_window": 4}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, False),
        ("gpt2", {}, False),
        ("bloom", {}, False),
    ],
)
def test_values_and_gradients_equal_one_trace_at_a_time(model_type, changes, tree, caplog):
    plain = small_model(model_type, **changes)
    backbone = Backbone(copy.deepcopy(plain))
    plan = TreePlan(TRACES)
    hidden, logprobs = backbone(plan, logprobs=True, temperature=0.7)
    assert backbone.shares(plan) == tree
    assert ("padded batches" in caplog.text) != tree

    states, tokens, steps = [], [], []
    for trace in TRACES:
        ids = torch.tensor([token for segment in trace for token in segment])
        output = plain(ids[None], output_hidden_states=True)
        chosen = (
            (output.logits[0, :-1] / 0.7).log_softmax(-1).gather(1, ids[1:, None])[len(trace[0]) - 1 :, 0]
        )
        states.append(output.hidden_states[-1][0])
        tokens.append(chosen)
        steps += [part.sum() for part in chosen.split([len(segment) for segment in trace[1:]])]
    expected = torch.cat(states), torch.cat(tokens), torch.stack(steps)
    actual = torch.cat([hidden[plan.tokens(path)] for path in plan.paths]), logprobs.tokens, logprobs.steps
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    upstream = [torch.randn_like(output) / len(output) for output in expected]
    ours = torch.autograd.grad(actual, list(backbone.parameters()), upstream)
    theirs = torch.autograd.grad(expected, list(plain.parameters()), upstream)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_probe_catches_a_wrong_tree(monkeypatch, caplog):
    monkeypatch.setattr(backbone_module, "tree_attention", lambda query, *_: query)
    assert not Backbone(small_model("llama")).uses_tree
    assert "did not reproduce" in caplog.text


def test_tree_attention_without_a_plan_raises():
    backbone = Backbone(small_model("llama"))
    backbone(TreePlan(TRACES))
    with pytest.raises(RuntimeError, match="without a plan"):
        backbone.model(torch.tensor([[1, 2]]))
