"""Parts of the service that need no Ray."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prm import Item
from prm_serve.batching import as_work, score_together
from prm_serve.transcripts import split_query

TEMPLATES = [
    (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>",
    ),
    (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    ("<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>"),
    ("<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ("<|user|>\n{}<|end|>\n<|assistant|>\n", "<|end|><|endoftext|>"),
    ("<s>[INST] Hello [/INST] Hi</s>[INST] {} [/INST]", "</s>"),
]
TEXT = st.text("ab 1\n<|>[]", max_size=30).filter(lambda text: "<|" not in text).map(str.strip)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(TEMPLATES), TEXT, TEXT)
def test_a_query_gives_back_its_problem_and_response(template, problem, response):
    prompt = template[0].format(problem)
    for known in (prompt, None):
        assert split_query(prompt + response + template[1], known) == (problem, response)


def test_a_plain_prompt_and_one_whose_start_was_cut():
    assert split_query("<s>Q: 1 + 1\nA: 2</s>", "Q: 1 + 1\nA:") == ("Q: 1 + 1\nA:", "2")
    long = " ".join(map(str, range(200)))
    assert split_query(f"{long[100:]} So 3", long) == (long, "So 3")
    with pytest.raises(ValueError, match="does not hold its prompt"):
        split_query("2", "another")


def test_a_request_that_breaks_the_model_fails_alone(local, monkeypatch):
    scorer, score = local["a"], local["a"].score_encoded

    def exhausted(entries, aggregate):
        if any(entry.tokens > 8 for entry in entries):
            raise torch.OutOfMemoryError("no memory")
        return score(entries, aggregate)

    items = [Item(prompt="1", steps=["2"] * steps) for steps in (1, 9, 2)]
    expected = scorer.score(items)
    monkeypatch.setattr(scorer, "score_encoded", exhausted)
    (first, bad, last), _ = score_together(
        [next(as_work(scorer, [scorer.encode(item)], "min")) for item in items]
    )
    assert (first[0][0], last[0][0]) == (expected[0], expected[2]) and "no memory" in str(bad)
