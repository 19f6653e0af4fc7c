"""Between a policy's text and its token ids."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import pairwise

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prm.data.records import Prompt, as_messages, prompt_text
from prm.data.steps import THINK_CLOSE, THINK_OPEN
from prm.errors import InputError
from prm.model.encoder import leading_ids, text_ids

# Some templates write today's date, which would give a resumed run other prompts.
TEMPLATE_DATE = datetime(2025, 1, 1)
_PROBE = "\ue000"
_BLANK_END = re.compile(r"\s\n\Z")


class PolicyCodec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._leading = leading_ids(tokenizer)
        special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        # Think tags are part of a response, even where the tokeniser calls them special.
        self._think = {text: n for n, text in special.items() if text in (THINK_OPEN, THINK_CLOSE)}
        self._special = {n: text for n, text in special.items() if text not in self._think}
        self.special_think_tags = bool(self._think)
        self._breaks: dict[int, bool] = {}
        # A problem's rollouts all start from one rendering.
        self._rendered = lru_cache(maxsize=4096)(self._render)

    def input_ids(self, prompt: Prompt, prefix: str) -> list[int]:
        """The prefix follows the template: inside a message, some templates would drop its thinking."""
        ids, prefix = self.prompt_ids(prompt), self._without_second_opening(prompt, prefix)
        for piece in re.split(f"({'|'.join(self._think)})", prefix) if self._think else [prefix]:
            ids += [self._think[piece]] if piece in self._think else text_ids(self.tokenizer, piece)
        return self._as_continued(ids, prefix)

    def server_input(self, prompt: Prompt, prefix: str) -> str | list[int]:
        """The same as text; but as ids where a server would read others, such as a user's control token."""
        alone = text_ids(self.tokenizer, prefix) if _BLANK_END.search(prefix) else []
        if self._spells_control(prompt_text(prompt) + prefix) or self._as_continued(alone, prefix) != alone:
            return self.input_ids(prompt, prefix)
        start = self.tokenizer.bos_token if self._leading else ""  # a server adds its own
        return self._text(prompt).removeprefix(start) + self._without_second_opening(prompt, prefix)

    def opens_thinking(self, prompt: Prompt) -> bool:
        return bool(self.tokenizer.chat_template) and self._text(prompt).rstrip().endswith(THINK_OPEN)

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """The prompt in the model's chat template, or followed by a newline if it has none."""
        if not self.tokenizer.chat_template:
            return self._leading + text_ids(self.tokenizer, prompt_text(prompt) + "\n")
        if not self._spells_control(prompt_text(prompt)):
            return self._markup_ids(self._text(prompt))
        # A user's text spells a control token. Tokenise it apart from the template, so it stays text.
        messages = as_messages(prompt)
        slots = tuple((message.role, f"\0{number}\0") for number, message in enumerate(messages))
        ids = []
        for number, piece in enumerate(re.split(r"\0(\d+)\0", self._rendered(slots))):
            ids += (
                text_ids(self.tokenizer, messages[int(piece)].content)
                if number % 2
                else self._markup_ids(piece)
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self._special]
        return str(self.tokenizer.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def continuation(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """Decoded after its context, since SentencePiece drops the space that a text starts with."""
        context, whole = self.decode(before[-1:]), self.decode([*before[-1:], *ids])
        return whole.removeprefix(context) if whole.startswith(context) else self.decode(ids)

    def lines(self, ids: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """The ids cut after each line break, which is where related prompts and prefixes part."""
        for token in set(ids).difference(self._breaks):
            self._breaks[token] = "\n" in self.decode([token])
        stops = [stop for stop, token in enumerate(ids[:-1], 1) if self._breaks[token]]
        return tuple(ids[start:stop] for start, stop in pairwise([0, *stops, len(ids)]))

    def cut_at(
        self, ids: Sequence[int], starts: Iterable[int], before: Sequence[int] = ()
    ) -> list[Sequence[int]]:
        """Sampled ids cut at these characters of their text, with no tokenising again.

        A piece starts at the token that holds its first character. It is empty if one token holds two cuts.
        """

        def length(last: int) -> int:
            """With its character whole: decoded, a part of one can be longer."""
            texts = (self.continuation(before, ids[:stop]) for stop in range(last + 1, last + 5))
            whole = next((text for text in texts if not text.endswith("\ufffd")), None)
            return len(self.continuation(before, ids[: last + 1]) if whole is None else whole)

        cuts = [0]
        for character in starts:
            cuts.append(bisect_left(range(len(ids)), character + 1, lo=cuts[-1], key=length))
        return [ids[start:stop] for start, stop in pairwise([*cuts, len(ids)])]

    def _as_continued(self, ids: list[int], prefix: str) -> list[int]:
        """Some tokenisers join line breaks only at a text's end, and the model then expects no next step."""
        if not _BLANK_END.search(prefix):
            return ids
        ending = self.continuation(ids[:-1], ids[-1:])
        *pieces, last = text_ids(self.tokenizer, f"{ending}x")
        sound = self.decode([last]) == "x" and self.continuation(ids[:-1], pieces) == ending
        return ids[:-1] + pieces if sound else ids

    def _text(self, prompt: Prompt) -> str:
        if not self.tokenizer.chat_template:
            return prompt_text(prompt) + "\n"
        return self._rendered(tuple((message.role, message.content) for message in as_messages(prompt)))

    @cached_property
    def _takes_parts(self) -> bool:
        """Some templates, such as Llama Guard's, silently drop content that is not a list of parts."""

        def shows(content: object) -> bool:
            with suppress(TemplateError, TypeError):
                chat = [{"role": "user", "content": content}]
                return _PROBE in self.tokenizer.apply_chat_template(chat, tokenize=False)
            return False

        return not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])

    def _render(self, turns: tuple[tuple[str, str], ...]) -> str:
        chat = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}
            for role, text in turns
        ]
        template = re.sub(
            r"""strftime_now\((['"])(.*?)\1\)""",
            lambda call: repr(TEMPLATE_DATE.strftime(call[2])),
            self.tokenizer.get_chat_template(),
        )
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    chat, chat_template=template, tokenize=False, add_generation_prompt=True
                )
            )
        except TemplateError as error:
            raise InputError(
                f"The policy's chat template refuses the prompt {turns[-1][1][:60]!r}: {error}"
            ) from None

    def _spells_control(self, text: str) -> bool:
        return any(token in text for token in self._special.values())

    def _without_second_opening(self, prompt: Prompt, prefix: str) -> str:
        opening = re.match(rf"\s*{THINK_OPEN}\n?", prefix)
        return prefix[opening.end() :] if opening and self.opens_thinking(prompt) else prefix

    def _markup_ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))


def end_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end a response, the tokeniser's own first."""
    configured = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return [token for token in dict.fromkeys(ids) if token is not None]
