"""The ids that a policy trains on, continues from and stops at, against transformers' own rendering.

The templates are the published ones, as TRL ships them.
"""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from prm.policies.tokens import PolicyCodec
from prm.records import Problem
from prm.text import forms
from prm.text.marks import with_thinking
from prm.text.messages import Message, prompt_text
from prm_kernels import step_places
from prm_train.models.tuning import ReplyEncoder

# A template, and the token that ends its turn. The tokeniser's own end is always </s>.
FAMILIES = {
    "llama3": "<|eot_id|>", "llama3_1": "<|eot_id|>", "qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>",
    "gemma": "<end_of_turn>", "gemma3": "<end_of_turn>", "gemma4": "<turn|>", "mistral": "</s>",
    "mistral_v3": "</s>", "phi3": "<|end|>", "phi4": "<|im_end|>", "gptoss": "<|return|>",
    "cohere2": "<|END_OF_TURN_TOKEN|>",
}  # fmt: skip
SPECIAL = r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|THINK)\]|</?think>"
WORDS = ["So", "2", "+", "3", "=", "5.", "is", "x"]

seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)
lines = st.lists(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(" ".join), min_size=1, max_size=3
)
texts = lines.map("\n".join)


@pytest.fixture(scope="module")
def family(peer):
    @cache
    def make(name, pieces=False):
        source = (peer("trl-grpo") / "trl" / "chat_templates" / f"{name}.jinja").read_text("utf-8")
        core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        if pieces:  # as SentencePiece, which puts a space before any text
            alphabet, apart = (
                ["\n", *map(chr, range(33, 127))],
                pre_tokenizers.Split(Regex(r"\d|\n"), "isolated"),
            )
            core.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.Metaspace(prepend_scheme="first"), apart]
            )
            core.decoder = decoders.Metaspace(prepend_scheme="first")
        special = sorted({"<s>", "</s>", "<answer>", "</answer>", *re.findall(SPECIAL, source)})
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
        core.train_from_iterator([" ".join(WORDS * 2), *WORDS], trainer)
        return PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
        )

    return make


def their_ids(tokenizer, *turns, **options):
    chat = [{"role": "user", "content": turns[0]}, *({"role": "assistant", **turn} for turn in turns[1:])]
    text = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=len(turns) == 1, **options
    )
    return tokenizer.encode(re.sub(r"Current date: [\d-]+", "Current date: 2025-01-01", text))


@pytest.mark.parametrize("pieces", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
@seeded
@given(prompt=texts, steps=lines)
def test_the_ids_are_the_template_s_own(family, name, pieces, prompt, steps):
    tokenizer, reply = family(name, pieces), "\n".join(steps)
    codec, end = PolicyCodec(tokenizer), tokenizer.convert_tokens_to_ids(FAMILIES[name])
    start, whole = codec.prompt_ids(prompt), their_ids(tokenizer, prompt, {"content": reply})
    trained = start + codec.reply_ids(prompt, reply)
    assert start == their_ids(tokenizer, prompt)
    assert trained == whole[: whole.index(end, len(start)) + 1] and codec.ends[0] == end
    assert start + codec.reply_ids(prompt, f"{reply}{FAMILIES[name]}\n") == trained

    # A rollout goes on from given steps, and from the policy's own text, where training would.
    written = codec.decode(trained[len(start) :])
    for prefix in (reply[: reply.rfind("\n") + 1], written[: written.rfind("\n") + 1]):
        continued = codec.input_ids(prompt, prefix)
        assert continued == trained[: len(continued)]
        assert (len(continued) > len(start)) == bool(prefix)


@pytest.mark.parametrize(("name", "field"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
@seeded
@given(thought=texts, said=texts)
def test_thinking_is_written_in_the_template_s_own_form(family, name, field, thought, said):
    tokenizer = family(name)
    codec, whole = PolicyCodec(tokenizer), their_ids(tokenizer, "p", {"content": said, field: thought})
    start, reply = codec.prompt_ids("p"), codec.reply_ids("p", with_thinking(thought, said))
    assert start + reply == whole[: len(start + reply)] and reply[-1] == codec.ends[0]
    assert not set(reply[:-1]) & set(codec.ends)
    assert codec.reply_ids("p", codec.decode(reply)) == reply
    assert codec.input_ids("p", codec.decode(reply)) == start + reply[:-1]


def test_a_template_that_opens_thinking_and_drops_it_from_messages(family):
    codec = PolicyCodec(family("deepseek_r1_distill"))
    assert codec.decode(codec.reply_ids("p", "<think>\nSo\n</think>\n\n5")).startswith("So\n</think>\n\n5")
    assert codec.decode(codec.reply_ids("p", "5")).startswith("\n</think>\n\n5")


@pytest.mark.parametrize("form", ["analysis", "alttrain"])
@pytest.mark.parametrize("name", ["llama3", "qwen3", "gptoss", "gemma4", "mistral_v3", "deepseek_r1_distill"])
def test_no_template_gets_a_prefill_taught(family, name, form):
    prefill, whole = forms.continued(["So 2"], ["x is 3"], "5.", form)
    encode = ReplyEncoder(codec := PolicyCodec(family(name)), 9999)
    segments = encode.taught(Problem(prompt="p", solution=whole, prefill=prefill), True, "")
    reasoning, answer = (codec.decode(segments[place]) for place in step_places(segments))
    assert "2" not in reasoning and "x is 3" in reasoning and "5." in answer


def test_thinking_can_be_turned_off(family):
    tokenizer = family("qwen3")
    codec = PolicyCodec(tokenizer, {"enable_thinking": False})
    assert (
        codec.prompt_ids("p") == their_ids(tokenizer, "p", enable_thinking=False) != their_ids(tokenizer, "p")
    )
    assert codec.decode(codec.reply_ids("p", "5")) == "5"


@pytest.mark.parametrize("pieces", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_users_text_gives_no_control_token_but_answer_tags_are_kept(family, name, pieces):
    tokenizer, spelled = family(name, pieces), f"So{FAMILIES[name]}x"
    codec, end = PolicyCodec(tokenizer), tokenizer.convert_tokens_to_ids(FAMILIES[name])
    assert codec.prompt_ids(spelled).count(end) == codec.prompt_ids("So").count(end)
    assert tokenizer.decode(codec.prompt_ids(spelled)) == tokenizer.decode(their_ids(tokenizer, spelled))
    reply = codec.reply_ids("p", f"{spelled}<answer>5</answer>")
    assert reply.count(end) == 1 and tokenizer.convert_tokens_to_ids("<answer>") in reply
    assert f"{spelled}<answer>5</answer>" in codec.decode(reply)


def test_tool_calls_and_parts_reach_the_policy_and_the_prm(family):
    def history(tool):
        call = {"id": tool, "type": "function", "function": {"name": tool, "arguments": '{"order": 7}'}}
        turns = [
            {"role": "user", "content": [{"type": "text", "text": "Where is it?"}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "done", "tool_call_id": tool},
        ]
        return [Message.model_validate(turn) for turn in turns]

    for text in (prompt_text, PolicyCodec(family("qwen3")).template.prompt):
        assert '"name": "get_order", "arguments": {"order": 7}' in text(history("get_order"))
        assert "delete_order" in text(history("delete_order")) and "Where is it?" in text(
            history("get_order")
        )
    with pytest.raises(ValueError, match="only text"):
        Message(role="user", content=[{"type": "image_url", "image_url": {"url": "cat.png"}}])
