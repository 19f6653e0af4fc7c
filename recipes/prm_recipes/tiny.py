"""Untrained Llamas and tokenisers for the generated problems, made here so that nothing is downloaded."""

import re
from collections.abc import Iterable

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from prm.tasks import shop
from prm.tasks.arithmetic import VOCABULARY

# A run of tags, a word with the space before it, or any other character.
_WORD = r"(?:\]?</?[A-Za-z ]+>\[?)+| ?[A-Za-z]+|[\s\S]"
_AGENT_TEMPLATE = r"""
{%- if tools %}{{ 'tools: ' + tools | tojson + '\n' }}{% endif %}
{%- for message in messages %}
{{- message.role + ':' + (' ' + message.content if message.content else '') }}
{%- for call in message.tool_calls or [] %}
{{- '\n<tool_call>' + call.function | tojson + '</tool_call>' }}
{%- endfor %}
{{- '<eos>' if message.role == 'assistant' else '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """For the arithmetic problems."""
    symbols = [word for word in VOCABULARY if not word.isdigit()]
    core = _core(VOCABULARY, "|".join(map(re.escape, symbols)))
    # "7+5=12" reads the same as "7 + 5 = 12".
    core.normalizer = normalizers.Sequence(
        [normalizers.Replace(Regex(f" *{re.escape(s.strip())} *"), s) for s in symbols if s.strip()]
    )
    return _wrapped(core)


def word_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """A token for each word of these texts."""
    words = {word for text in texts for word in re.findall(_WORD, text)}
    spaced = {f" {word}" for word in words if word.isalpha()}
    return _wrapped(_core(sorted({"\n", *words, *spaced, *(word.strip() or " " for word in words)}), _WORD))


def puzzle_tokenizer(largest: int) -> PreTrainedTokenizerFast:
    """For the Game of 24. Spaces are not tokens, so a number is the same one wherever it stands."""
    core = _core([*map(str, range(largest + 1)), *"+-*/=()\n", "(left:"], r"\d+|\(left:|[\s\S]")
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "removed"), core.pre_tokenizer])
    spacing = [decoders.Replace(Regex(r"\A(?=[\s\S])"), " "), decoders.Fuse()]
    core.decoder = decoders.Sequence([*spacing, decoders.Replace(Regex(r"\A | (?=[)\n])|(?<=[(\n]) "), "")])
    return _wrapped(core)


def shop_tokenizer() -> PreTrainedTokenizerFast:
    """With a chat template for tools."""
    words = shop.vocabulary()
    return _wrapped(
        _core(words, "|".join(map(re.escape, sorted(words, key=len, reverse=True)))), _AGENT_TEMPLATE
    )


def tiny_policy(
    seed: int, layers: int = 3, width: int = 64, tokenizer: PreTrainedTokenizerFast | None = None
) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    tokenizer = tokenizer or tiny_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=256,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    return LlamaForCausalLM(config), tokenizer


def _core(words: list[str], pattern: str) -> Tokenizer:
    numbers = {word: number for number, word in enumerate(["<unk>", "<eos>", *words])}
    core = Tokenizer(models.WordLevel(numbers, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    core.decoder = decoders.Fuse()
    return core


def _wrapped(
    core: Tokenizer, template: str = "{{ messages[-1].content + '\\n' }}"
) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template=template,
    )
