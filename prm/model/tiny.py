"""An untrained Llama and tokeniser for the arithmetic problems, made here so that nothing is downloaded."""

import re

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from prm.data.arithmetic import VOCABULARY


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    words = ["<unk>", "<eos>", *VOCABULARY]
    symbols = [word for word in VOCABULARY if not word.isdigit()]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    # "7+5=12" reads the same as "7 + 5 = 12".
    core.normalizer = normalizers.Sequence(
        [normalizers.Replace(Regex(f" *{re.escape(s.strip())} *"), s) for s in symbols if s.strip()]
    )
    core.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template="{{ messages[-1].content + '\\n' }}",
    )


def tiny_policy(
    seed: int, layers: int = 3, width: int = 64
) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    tokenizer = tiny_tokenizer()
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
