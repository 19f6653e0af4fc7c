import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from prm import InputError, Scored, Scorer
from prm.rl.tokens import TokenisedResponse
from prm.rl.verl import compute_score
from prm.text.steps import step_spans


def scored(text):
    spans = step_spans(text, "lines")
    return Scored(scores=[(n + 1) / 10 for n in range(len(spans))], reward=0, first_error=None, spans=spans)


def test_rewards_land_on_the_policy_s_tokens_whatever_the_prm_s_tokeniser(byte_tokenizer, make_prm):
    # One token a byte, but for "so" and ".\n": π takes two, and the emoji four.
    ids = [*byte_tokenizer.encode("so π\nx😀\ny.\nz"), *[byte_tokenizer.eos_token_id] * 2]
    response = TokenisedResponse(byte_tokenizer, ids)
    (result,) = Scorer.load(make_prm()).score([{"prompt": "1", "response": response.text}])
    assert (len(ids), response.step_ends(result)) == (16, [3, 9, 12, 13])
    a, b, c, d = result.scores
    assert response.rewards(result) == [0, 0, 0, a, 0, 0, 0, 0, 0, b, 0, 0, c, d, 0, 0]
    with pytest.raises(InputError, match="not of this response"):
        TokenisedResponse(byte_tokenizer, ids[:4]).rewards(result)


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes():
    pieces = ["<unk>", "<s>", "</s>", "▁a", "▁b", "<0x0A>", "<0xCF>", "<0x80>", "c\nd"]
    tokenizer = LlamaTokenizer({piece: number for number, piece in enumerate(pieces)})
    response = TokenisedResponse(tokenizer, [3, 4, 6, 7, 5, 6, 7, 8, 2])
    assert response.text == "a bπ\nπc\nd"
    assert response.rewards(scored(response.text)) == [0, 0, 0, 0.1, 0, 0, 0, 0.2, 0]  # of two, the lower


@settings(max_examples=150, deadline=None, derandomize=True)
@given(text=st.text("so .1\nπ😀é", max_size=40))
def test_a_step_ends_at_the_first_token_that_completes_it(byte_tokenizer, text):
    ids = byte_tokenizer.encode(text)
    response, result = TokenisedResponse(byte_tokenizer, ids), scored(text)
    assert response.text == text
    for (_, stop), end in zip(result.spans, response.step_ends(result) if result.spans else [], strict=True):
        assert [byte_tokenizer.decode(ids[:n]).startswith(text[:stop]) for n in (end, end + 1)] == [
            False,
            True,
        ]


def test_a_tool_s_output_is_not_the_policy_s_text(byte_tokenizer):
    turns = [
        byte_tokenizer.encode(text) for text in ("call<|end|>", "<|start|>tool\n42<|end|>", "done<|end|>")
    ]
    mask = [int(number != 1) for number, turn in enumerate(turns) for _ in turn]
    response = TokenisedResponse(byte_tokenizer, [token for turn in turns for token in turn], mask)
    assert response.text == "call\n\ndone"
    assert response.step_ends(scored(response.text)) == [3, len(mask) - 2]
    with pytest.raises(InputError, match="single-turn"):
        compute_score("gsm8k", "call 42 done", extra_info={"question": "q", "num_turns": 4})


def test_special_think_tags_stay_in_the_text(byte_tokenizer):
    tokenizer = copy.deepcopy(byte_tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    ids = tokenizer.encode("<think>a</think>b<|end|>")
    assert TokenisedResponse(tokenizer, ids).text == "<think>a</think>b"
