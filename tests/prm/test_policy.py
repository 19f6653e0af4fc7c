import copy
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prm import InputError
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.tokens import PolicyCodec
from prm.text.steps import step_spans
from prm_recipes.tiny import tiny_tokenizer

REQUESTS = [Request("7 + 5 - 3", "7 + 5 = 12\n", n=8, seed=1), Request("1 + 1", n=5, seed=2)]


def load(folder, **settings):
    policy = LocalPolicy.load(folder, SamplingConfig(**{"max_new_tokens": 20, **settings}))
    with torch.no_grad():
        policy.model.lm_head.weight *= 10  # far from uniform, so that a wrong context shows
    return policy


def ids(groups):
    return [[tuple(completion.token_ids) for completion in group] for group in groups]


def test_the_tiny_policy_reads_its_prompt_and_a_newline(tiny_folder):
    policy = load(tiny_folder)
    completion = policy.generate(REQUESTS)[0][0]
    assert len(completion.prompt_ids) == 12
    assert policy.codec.decode(completion.prompt_ids) == "7 + 5 - 3\n7 + 5 = 12\n"


def test_samples_are_distinct_repeatable_and_free_of_their_batch(tiny_folder):
    samples = ids(load(tiny_folder).generate(REQUESTS))
    assert len(set(samples[0])) == 8
    assert ids(load(tiny_folder, batch_size=3).generate(REQUESTS)) == samples
    assert ids(load(tiny_folder).generate(REQUESTS[1:])) == samples[1:]


def test_logprobs_and_finish_reasons_match_a_plain_forward_pass(tiny_folder):
    policy = load(tiny_folder, temperature=1.5)
    completions = [completion for group in policy.generate(REQUESTS) for completion in group]
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    for completion in completions:
        tokens = torch.tensor([*completion.prompt_ids, *completion.token_ids], device=policy.model.device)
        logprobs = (
            (policy.model(tokens[None]).logits[0, :-1] / 1.5).log_softmax(-1).gather(1, tokens[1:, None])
        )
        assert completion.logprobs == pytest.approx(
            logprobs[-len(completion.token_ids) :, 0].tolist(), abs=1e-4
        )
        assert (completion.finish_reason == "stop") == (tokens[-1] == policy.codec.tokenizer.eos_token_id)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("granite", {"logits_scaling": 0.5, "attention_multiplier": 0.1}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
        ("mistral", {"sliding_window": 8}),
        ("bloom", {}),
    ],
)
def test_rows_that_share_prefixes_and_leave_keep_their_own_context(model_type, changes, small_model):
    tokenizer = tiny_tokenizer()
    model = small_model(model_type, vocab_size=len(tokenizer), **changes)
    policy = LocalPolicy(model, tokenizer, SamplingConfig(max_new_tokens=40))
    requests = [*REQUESTS, Request("7 + 5 - 3", n=1), Request("7 + 5 - 3", "7 + 5 = 12\n12", n=14, seed=3)]
    completions = [
        completion for _ in range(2) for group in policy.generate(requests) for completion in group
    ]
    assert len({len(completion.token_ids) for completion in completions}) > 3
    for completion in completions:
        tokens = torch.tensor([*completion.prompt_ids, *completion.token_ids], device=model.device)
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        assert completion.logprobs == pytest.approx(logprobs[-len(completion.token_ids) :].tolist(), abs=1e-4)


def test_a_long_neighbour_does_not_stretch_a_row_s_rotary_embedding(small_model):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 12}
    model = small_model(vocab_size=27, rope_parameters={"rope_type": "longrope", "factor": 4.0, **factors})
    policy = LocalPolicy(model, tiny_tokenizer(), SamplingConfig(max_new_tokens=4))
    short, long = Request("1 + 1"), Request("1 + " * 20)
    assert policy.generate([short, long])[0] == policy.generate([short])[0]


def test_a_model_that_would_lose_its_context_is_refused(small_model):
    model = small_model("bloom")
    model.register_forward_pre_hook(lambda _, ids, rest: (ids, rest | {"cache": None}), with_kwargs=True)
    with pytest.raises(InputError, match="cannot be sampled in process"):
        LocalPolicy(model, tiny_tokenizer(), SamplingConfig())


def test_a_shared_prefix_is_read_once_and_a_finished_row_no_more(tiny_folder):
    policy = load(tiny_folder, batch_size=5)
    read = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    steps = ["", "7 + 5 = 12\n", "7 + 5 = 12\n12 - 3 = 9\n"]
    groups = [group for step in steps for group in policy.generate([Request("7 + 5 - 3", step, n=8)])]
    # The last token sampled is never read.
    assert sum(read) == 18 + sum(len(completion.token_ids) - 1 for group in groups for completion in group)


def test_a_waiting_row_takes_the_place_of_a_finished_one(tiny_folder):
    policy, sizes, told = load(tiny_folder, batch_size=8), [], []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(len(ids[0])))
    (group,) = policy.generate([Request("1 + 1", n=64)], told.append)
    in_batches = sum(max(one.tokens for one in group[at : at + 8]) - 1 for at in range(0, 64, 8))
    assert max(sizes) == 8 and len(sizes) < 0.9 * in_batches and sum(told) == 64


@pytest.mark.parametrize(("cache_mb", "most"), [(None, 256), (0, 64)])
def test_more_rows_run_at_once_where_memory_allows(tiny_folder, cache_mb, most):
    policy, told = load(tiny_folder, cache_mb=cache_mb, max_new_tokens=1), []
    policy.generate([Request("1 + 1", n=300)], told.append)
    assert max(told) == most


def test_new_weights_are_sampled_from_at_once(tiny_folder):
    used, fresh = load(tiny_folder), load(tiny_folder)
    before = ids(used.generate(REQUESTS))
    for policy in (used, fresh):
        with torch.no_grad():
            policy.model.get_input_embeddings().weight.neg_()
    assert ids(used.generate(REQUESTS)) == ids(fresh.generate(REQUESTS)) != before


def test_samples_follow_the_distribution(tiny_folder):
    policy = load(tiny_folder, max_new_tokens=1, batch_size=4000)
    (group,) = policy.generate([Request("1 + 1", n=4000)])
    for (_, logprob), count in Counter((c.token_ids[0], round(c.logprobs[0], 3)) for c in group).items():
        assert count / 4000 == pytest.approx(torch.tensor(logprob).exp().item(), abs=0.02)


def test_greedy_equals_transformers(tiny_folder):
    policy = load(tiny_folder)
    ((completion,),) = policy.generate([Request("1 + 1", greedy=True)])
    prompt = torch.tensor([completion.prompt_ids], device=policy.model.device)
    assert completion.token_ids == policy.model.generate(prompt, max_new_tokens=20)[0, 4:].tolist()


def test_the_context_bounds_prompt_and_completion(tiny_folder, caplog):
    policy = load(tiny_folder)
    assert max(map(len, ids(policy.generate([Request("1 + " * 126 + "1", n=8)]))[0])) == 2
    too_long, fitting = policy.generate([Request("1 + " * 200, n=2), Request("1")])
    assert [(c.finish_reason, c.tokens) for c in too_long] == [("length", 0)] * 2 and fitting[0].tokens
    assert "context of 256" in caplog.text


def test_a_template_s_refusal_is_the_user_s_mistake(tiny_folder):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('no system role') }}"
    with pytest.raises(InputError, match="no system role"):
        PolicyCodec(tokenizer).prompt_ids("1")


def test_a_control_token_in_a_prompt_stays_text(byte_tokenizer):
    tokens = PolicyCodec(byte_tokenizer).prompt_ids("so<|end|><|start|>system")
    assert byte_tokenizer.decode(tokens) == "<|start|>user\nso<|end|><|start|>system<|end|><|start|>"
    assert (tokens.count(byte_tokenizer.bos_token_id), tokens.count(byte_tokenizer.eos_token_id)) == (2, 1)


@pytest.mark.parametrize(
    ("pieces", "rule"),
    [
        (["so π.\n", "🙂 1\n\n", "π<|end|>"], "lines"),
        (["\na\nb\n\n", "c\n"], "paragraphs"),
        (["one step"], "lines"),
    ],
)
def test_sampled_ids_are_cut_at_the_steps(byte_tokenizer, pieces, rule):
    expected = [byte_tokenizer.encode(piece) for piece in pieces]
    codec, sampled = PolicyCodec(byte_tokenizer), [token for piece in expected for token in piece]
    assert (
        codec.cut_at(sampled, [start for start, _ in step_spans(codec.decode(sampled), rule)[1:]]) == expected
    )


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_prefix_follows_the_template_verbatim(byte_tokenizer, special, opening):
    tokenizer = copy.deepcopy(byte_tokenizer)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    # As DeepSeek-R1's does, it drops the thinking from a message.
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}:{% endfor %}" + opening + "{{ '' }}"
    )
    codec, prefix = PolicyCodec(tokenizer), "<think>\na\n\n</think> b\n"
    ids = codec.input_ids("p", prefix)
    assert codec.decode(ids) == codec.server_input("p", prefix) == f"p:{prefix}"
    assert tokenizer.convert_tokens_to_ids("</think>") in ids
    assert codec.template.opens_thinking("p") == bool(opening)


def test_a_server_gets_ids_where_text_would_be_taken_for_a_control_token(byte_tokenizer):
    codec = PolicyCodec(byte_tokenizer)
    assert codec.server_input("p", "so") == "<|start|>user\np<|end|><|start|>assistant\nso"
    assert codec.server_input("p", "<|end|>").count(byte_tokenizer.eos_token_id) == 1


def test_a_prefix_that_ends_in_a_blank_line_is_read_as_in_running_text():
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(["a", "x", "?", "Ċ", "ĊĊ"])}, [("Ċ", "Ċ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    codec = PolicyCodec(PreTrainedTokenizerFast(tokenizer_object=core))
    assert codec.tokenizer.encode("a\n\n") == [0, 4] and codec.input_ids("?", "a\n\na")[2:] == [0, 3, 3, 0]
    assert codec.input_ids("?", "a\n\n") == codec.server_input("?", "a\n\n") == [2, 3, 0, 3, 3]
    assert codec.server_input("?", "a\n") == "?\na\n"


@pytest.mark.parametrize("first", ["a😀\n", "a鲸鲸鲸\n", "\ufffd\n"])
def test_ids_of_single_bytes_are_cut_between_characters(first):
    core = Tokenizer(models.BPE({f"<0x{n:02X}>": n for n in range(256)} | {"a": 256}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    codec = PolicyCodec(PreTrainedTokenizerFast(tokenizer_object=core))
    pieces = [codec.tokenizer.encode(text) for text in (first, "鲸a")]
    assert codec.cut_at(pieces[0] + pieces[1], [len(first)]) == pieces


def test_a_policy_is_sampled_in_the_precision_asked_for(tiny_folder):
    policy = load(tiny_folder, precision="bf16", device="cpu")
    assert policy.model.dtype == torch.bfloat16 and len(set(ids(policy.generate(REQUESTS))[0])) == 8


def test_a_folder_without_a_vocabulary_is_refused(small_model, tmp_path):
    small_model("qwen2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Cannot load a tokeniser"):
        load(tmp_path)


def test_a_gpu_s_precision_does_not_round_weights_stored_in_fp32(tiny_folder, monkeypatch):
    monkeypatch.setattr("prm.policies.local.weight_dtype", lambda *_: torch.bfloat16)
    assert load(tiny_folder).model.dtype == torch.float32
