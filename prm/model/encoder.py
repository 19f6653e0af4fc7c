"""The one encoder, shared by training, evaluation and serving."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from prm.data.records import Prompt, prompt_text
from prm.model.config import Template


def text_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Token ids of users' text, in which a special token's spelling stays text."""
    return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The start token, if this tokeniser puts one before text."""
    start = [tokenizer.bos_token_id]
    return start if tokenizer.encode("")[:1] == start else []


class Encoder:
    """Each segment is tokenised alone, so a step's ids never depend on its neighbours."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Template) -> None:
        self.tokenizer = tokenizer
        self._leading = leading_ids(tokenizer)
        self._prompt_end = text_ids(tokenizer, template.prompt_end)
        self._step_end = text_ids(tokenizer, template.step_end)

    def encode(self, prompt: Prompt, steps: Sequence[str]) -> list[tuple[int, ...]]:
        """The prompt's segment, then one for each step. A step is read at its segment's last token."""
        first, *rest = self.tokenizer(
            [prompt_text(prompt), *steps],
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        return [(*self._leading, *first, *self._prompt_end), *((*ids, *self._step_end) for ids in rest)]
