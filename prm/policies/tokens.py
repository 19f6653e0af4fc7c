"""Between a policy's text and its token ids."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prm.data.records import Message, Prompt, prompt_text
from prm.data.steps import SplitRule, step_spans
from prm.errors import InputError
from prm.model.encoder import leading_ids, text_ids


class PolicyCodec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._leading = leading_ids(tokenizer)
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._breaks: dict[int, bool] = {}

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """The prompt in the model's chat template, or followed by a newline if it has none."""
        if not self.tokenizer.chat_template:
            return self._leading + text_ids(self.tokenizer, prompt_text(prompt) + "\n")
        messages = [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt
        contents = [message.content for message in messages]
        if not any(token in content for token in self._special for content in contents):
            return self._markup_ids(self._render(messages, contents))
        # A user's text spells a control token. Tokenise it apart from the template, so it stays text.
        pieces = re.split(r"\0(\d+)\0", self._render(messages, [f"\0{i}\0" for i in range(len(messages))]))
        ids = []
        for number, piece in enumerate(pieces):
            ids += text_ids(self.tokenizer, contents[int(piece)]) if number % 2 else self._markup_ids(piece)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def lines(self, ids: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """The ids cut after each line break, which is where related prompts and prefixes part."""
        for token in set(ids).difference(self._breaks):
            self._breaks[token] = "\n" in self.decode([token])
        stops = [stop for stop, token in enumerate(ids[:-1], 1) if self._breaks[token]]
        return tuple(ids[start:stop] for start, stop in pairwise([0, *stops, len(ids)]))

    def cut(self, ids: Sequence[int], rule: SplitRule) -> list[Sequence[int]]:
        """Sampled ids cut into one piece for each step of their text, with no tokenising again.

        A piece starts at the token that holds its step's first character, so it owns the separator or end
        token after it. It is empty if one token holds the start of two steps.
        """
        starts = [0]
        for first_character, _ in step_spans(self.decode(ids), rule)[1:]:
            tokens = range(len(ids))
            starts.append(
                bisect_left(
                    tokens, first_character + 1, lo=starts[-1], key=lambda i: len(self.decode(ids[: i + 1]))
                )
            )
        return [ids[start:stop] for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True)]

    def _render(self, messages: list[Message], contents: list[str]) -> str:
        chat = [{"role": m.role, "content": text} for m, text in zip(messages, contents, strict=True)]
        try:
            return str(self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise InputError(
                f"The policy's chat template refuses the prompt {contents[-1][:60]!r}: {error}"
            ) from None

    def _markup_ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))


def end_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end a response, the tokeniser's own first."""
    configured = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return [token for token in dict.fromkeys(ids) if token is not None]
