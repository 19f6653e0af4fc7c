"""A tiny agent for the RL adapters' tests. To refund an order it should look it up, refund it, and say so."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

PROMPT = [{"role": "user", "content": "Refund order 7."}]
DONE = {"role": "assistant", "content": "Done."}
RESULTS = {"look": "paid 12", "refund": "sent 12", "delete": "0 left"}
ENDS = {"llama3_1": "<|eot_id|>"}


def look(order: int):
    """Look.

    Args:
        order: Which.
    """
    return RESULTS["look"]


def refund(order: int):
    """Refund.

    Args:
        order: Which.
    """
    return RESULTS["refund"]


def delete(order: int):
    """Delete.

    Args:
        order: Which.
    """
    return RESULTS["delete"]


FUNCTIONS = [look, refund, delete]
TOOLS = list(map(get_json_schema, FUNCTIONS))
TOOLS_BY_NAME = sorted(TOOLS, key=lambda tool: tool["function"]["name"])  # as TRL lists an environment's


class Shop:
    """The same as an environment of TRL's."""

    def reset(self, **_):
        self.refunded = False
        return " order 7."

    def get_reward(self):
        return float(self.refunded)

    def delete(self, order: int):
        return delete(order)

    def look(self, order: int):
        return look(order)

    def refund(self, order: int):
        self.refunded = True
        return refund(order)

    delete.__doc__, look.__doc__, refund.__doc__ = (FUNCTIONS[n].__doc__ for n in (2, 0, 1))


def call(*names, **more):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"order": 7}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def told(content):
    return {"role": "tool", "content": content}


def run(*names):
    return [*(one for name in names for one in (call(name), told(RESULTS[name]))), DONE]


RUNS = [(), *((a, *b) for a in ("look", "delete") for b in ([], ["refund"], ["delete"]))]


def tokenizer_for(trl, family="qwen2_5"):
    """With a published chat template. It learns whole phrases, so that a run is a few dozen tokens."""
    source = (trl / "trl" / "chat_templates" / f"{family}.jinja").read_text("utf-8")
    special = sorted({"<s>", "<pad>", *re.findall(r"<\|\w+\|>|</?think>", source)})
    tokens = {"bos_token": "<s>", "eos_token": ENDS.get(family, "<|im_end|>"), "pad_token": "<pad>"}
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    bare = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source, **tokens)
    texts = [bare.apply_chat_template(PROMPT + run(name), TOOLS, tokenize=False) for name in RESULTS]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        [part for text in texts for part in re.split("|".join(map(re.escape, special)), text)],
        trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source, **tokens)


def sampled(tokenizer, messages, prompt=PROMPT, tools=TOOLS, **options):
    """The ids after the prompt and their mask, as a trainer builds them: a turn is never written again."""

    def text(chat, answered):
        chat = [*prompt, *chat]
        return tokenizer.apply_chat_template(
            chat, tools, tokenize=False, add_generation_prompt=answered, **options
        )

    end, pieces = tokenizer.eos_token, []
    turns = [at for at, one in enumerate(messages) if one["role"] == "assistant"]
    for at, following in zip(turns, [*turns[1:], len(messages)], strict=True):
        start, whole = text(messages[:at], True), text(messages[: at + 1], False)
        assert whole.startswith(start)
        pieces.append((whole[len(start) :].rstrip(), 1))
        if following > at + 1:
            after = text(messages[:following], following < len(messages))
            pieces.append((after.split(end, whole.count(end))[-1], 0))
    encoded = [(tokenizer.encode(piece, add_special_tokens=False), own) for piece, own in pieces]
    return [token for ids, _ in encoded for token in ids], [own for ids, own in encoded for _ in ids]
