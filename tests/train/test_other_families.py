"""Training models whose tokens and layers are not laid out as our own tiny one's."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from prm import InputError, Scorer
from prm.model.checkpoint import Checkpoint
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.records import Problem
from prm_train.config import WarmStartConfig
from prm_train.engine.job import Job
from prm_train.warm_start import WarmStart
from tests.train.runs import LIKELIHOOD, train

PROBLEM = Problem(prompt="2+3?", answer="5", solution="So\n<answer>5</answer>")


@pytest.fixture
def base(byte_tokenizer, small_model, tmp_path):
    """Its template ends a turn with <|end|>, which neither its tokeniser nor its config knows as an end."""

    def make(untrained_end=False, rowless=(), **changes):
        tokenizer = copy.deepcopy(byte_tokenizer)
        tokenizer.add_tokens(
            ["<answer>", "</answer>", *(f"<spare{n}>" for n in range(30))], special_tokens=True
        )
        tokenizer.add_special_tokens({"eos_token": "<eos>"})
        tokenizer.chat_template += "{{ 'assistant\\n' if add_generation_prompt }}"
        model = small_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **changes)
        if untrained_end:
            rows = model.lm_head.weight.data
            rows[-31:-1] = rows[tokenizer.convert_tokens_to_ids("<|end|>")].clone()
        tokenizer.add_tokens(list(rowless))
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "base")
        return tmp_path / "base"

    return make


def tuned(model, steps=150, problem=PROBLEM, **settings):
    tuning = WarmStart(model, [], WarmStartConfig(lr=1e-2, max_steps=steps, **settings), SamplingConfig())
    tuning.train([problem], Job("Warm", model.with_name("tuned")))
    return model.with_name("tuned")


@pytest.mark.parametrize("lora", [None, {"rank": 16}])
def test_a_tuned_policy_stops_at_the_turn_s_end_here_and_in_plain_transformers(base, lora):
    policy = LocalPolicy.load(
        folder := tuned(base(untrained_end=True), lora=lora), SamplingConfig(max_new_tokens=40)
    )
    (group,) = policy.generate([Request(PROBLEM.prompt, n=32)])
    assert sum((one.text, one.finish_reason) == (PROBLEM.solution, "stop") for one in group) > 24
    prompt = torch.tensor([policy.codec.prompt_ids(PROBLEM.prompt)])
    written = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=40)[
        0, prompt.shape[1] :
    ]
    assert policy.codec.tokenizer.decode(written) == f"{PROBLEM.solution}<|end|>"


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_on_an_outer_layer_trains_that_layer_alone(base, tied, target):
    model = base(tie_word_embeddings=tied)
    folders = model, tuned(model, 5, lora={"rank": 2, "targets": [target]})
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in folders)
    moved = [
        not torch.equal(before.get_parameter(name), after.get_parameter(name))
        for name in ("lm_head.weight", "model.embed_tokens.weight")
    ]
    assert moved == [target == "lm_head", target == "embed_tokens"]


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_an_adapter_on_tied_weights_changes_no_score(base, toy_traces, tmp_path, target):
    lora = {"rank": 4, "targets": ["q_proj", target]}
    train(base(tie_word_embeddings=True), toy_traces, tmp_path / "prm", lr=2e-2, lora=lora, head=LIKELIHOOD)
    merged = Scorer.load(tmp_path / "prm", device="cpu")
    apart = Scorer(Checkpoint.load(tmp_path / "prm"), "", merged.config)
    item = {"prompt": "1 + 1", "steps": ["1", "2"]}
    logits = [torch.tensor(scorer.score([item])[0].scores).logit() for scorer in (merged, apart)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


def test_a_token_without_an_embedding_is_named_wherever_it_is_used(base, toy_traces, tmp_path):
    model, problem = base(rowless=["<step>"]), Problem(prompt="p", solution="<step>5")
    marked = [trace.model_copy(update={"prompt": "<step>"}) for trace in toy_traces]
    for use in (
        lambda: WarmStart(model, [], WarmStartConfig(), SamplingConfig()).plan([problem], 0),
        lambda: train(model, marked, tmp_path / "refused"),
        lambda: LocalPolicy.load(model, SamplingConfig()).generate([Request("<step>")]),
    ):
        with pytest.raises(InputError, match=r"<step>.*resize_token_embeddings"):
            use()
    train(model, toy_traces, tmp_path / "prm")
    good, bad = Scorer.load(tmp_path / "prm").score(
        [{"prompt": "p", "steps": [step]} for step in ("a", "<step>")]
    )
    assert good.scores and bad.error.code == "invalid_text"


@pytest.mark.parametrize("label", [True, False])
def test_labels_of_one_class_are_refused(tiny_folder, toy_traces, tmp_path, label):
    traces = [trace.model_copy(update={"labels": [label] * len(trace.labels)}) for trace in toy_traces]
    with pytest.raises(InputError, match="Every step is labelled"):
        train(tiny_folder, traces, tmp_path)


def test_an_adapter_may_leave_the_first_layers_alone(base):
    before = AutoModelForCausalLM.from_pretrained(folder := base(num_hidden_layers=3)).state_dict()
    after = AutoModelForCausalLM.from_pretrained(tuned(folder, 2, lora={"layers": 2})).state_dict()
    assert {name.split(".")[2] for name in before if not before[name].equal(after[name])} == {"1", "2"}


def test_an_instruct_model_s_end_token_counts_as_trained(hub):
    from prm.model.loading import load_language_model
    from prm.model.lora import is_untrained

    model, tokenizer = load_language_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<gh_stars>"])
    assert [is_untrained(model, token) for token in tokens] == [False, True]
