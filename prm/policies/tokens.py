"""Between a policy's text and its token ids."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prm.model.encoder import leading_ids, require_rows, text_ids
from prm.model.loading import embedding_rows
from prm.policies.chat_template import ChatTemplate, jinja
from prm.text import marks
from prm.text.messages import Message, Prompt, as_messages, prompt_text
from prm_kernels import Context

_ANSWER_MARK = f"{marks.ANSWER_OPEN}|{marks.ANSWER_CLOSE}"
_BLANK_END = re.compile(r"\s\n\Z")
# A character that no text holds. It stands in for the first of a control token's spelling.
_HIDDEN = "\U0010fffd"


class PolicyCodec:
    """Its ids are those of the chat template's whole text, but users' text never gives a control token.

    Other special tokens, such as marks of thinking or of an answer, are part of a response.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        variables: Mapping[str, Any] | None = None,
        ends: Iterable[int | None] = (),
        rows: int = sys.maxsize,
    ) -> None:
        self.tokenizer, self._rows, self._leading = tokenizer, rows, leading_ids(tokenizer)
        source = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.template = ChatTemplate(
            jinja(source, {**tokenizer.special_tokens_map, **(variables or {})}) if source else None
        )
        added = {token.content: n for n, token in tokenizer.added_tokens_decoder.items()}
        special = {token.content: n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        configured = [n for n in (tokenizer.eos_token_id, *ends) if n is not None]
        self._closing, turn_end = _turn_end(self.template.after_reply, added, configured)
        # The tokens that end a response, the template's own first.
        self.ends = list(dict.fromkeys([*turn_end, *configured]))
        self._thinking = next(
            (pair for pair in marks.THINKING_PAIRS if pair[1] in source), marks.THINKING_PAIRS[0]
        )
        self._silent = {*self.ends, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
        control = {
            text
            for text, n in special.items()
            if n in self._silent
            or n >= rows
            or text in source
            or marks.END.fullmatch(text)
            or marks.TURN.match(text)
        }
        marked = {
            text for text in control if marks.THINKING.fullmatch(text) or re.fullmatch(_ANSWER_MARK, text)
        }
        self._special = _any_of(special)
        self._control = _any_of(control - marked)
        own_text = "".join(
            f"{re.escape(text)}|" for text in [*self.template.own_text, self._closing] if text.strip()
        )
        self._markup = re.compile(
            f"{own_text}{marks.THINKING.pattern}|{_any_of(special.keys() - control | marked).pattern}"
        )
        # Those that a server must not leave out of a response.
        self.response_tokens = [
            text for text in special if text in marks.RESPONSE_TOKENS or text not in control
        ]
        self._verbatim = False
        self._breaks: dict[int, bool] = {}

    @classmethod
    def of(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any] | None
    ) -> Self:
        ends = model.generation_config.eos_token_id
        return cls(tokenizer, variables, ends if isinstance(ends, list) else [ends], embedding_rows(model))

    def take_prompts_verbatim(self) -> None:
        """From now on a prompt is the whole input but for a newline, and its control tokens count."""
        self.template, self._verbatim = ChatTemplate(None), True

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """The prompt in the model's chat template, or followed by a newline if it has none."""
        if self._verbatim:
            text = self.template.prompt(prompt).removeprefix(
                self.tokenizer.bos_token if self._leading else ""
            )
            return self._leading + self._markup_ids(text)
        if not self.tokenizer.chat_template:
            return self._leading + text_ids(self.tokenizer, self.template.prompt(prompt))
        if not self._special.search(prompt_text(prompt)):
            return self._markup_ids(self.template.prompt(prompt))
        dumped = (message.model_dump_json() for message in as_messages(prompt))
        hidden = [
            self._special.sub(lambda token: _HIDDEN.join(token[0].partition(token[0][0])[1:]), one)
            for one in dumped
        ]
        text = self.template.prompt(list(map(Message.model_validate_json, hidden)))
        return self._mixed_ids(text, self._special, first=True)

    def input_ids(self, prompt: Prompt, prefix: str) -> list[int]:
        """What the policy reads in order to go on from `prefix`."""
        return self._as_continued(self._ids(prompt, self.template.begun(prompt, prefix)), prefix)

    def reply_ids(self, prompt: Prompt, response: str) -> list[int]:
        """What follows `prompt_ids` in a whole reply, with the turn's end."""
        for end in self.tokenizer.convert_ids_to_tokens(self.ends):
            response = response.rstrip().removesuffix(end) if response.rstrip().endswith(end) else response
        for ours, theirs in zip(marks.THINKING_PAIRS[0], self._thinking, strict=True):
            response = response.replace(ours, theirs)
        ids = self._ids(prompt, self.template.reply(prompt, response) + self._closing)
        return ids[len(self.prompt_ids(prompt)) :] + self.ends[:1]

    def turn_ids(self, prompt: Prompt, message: Message) -> list[int]:
        """The same of an agent's message."""
        if not message.tool_calls:
            return self.reply_ids(prompt, message.text)
        written = self.template.turn(prompt, message) + self._closing
        # The template's marks around a call are control tokens too, and the message's own text holds none.
        markup = self._markup if self._special.search(message.text) else self._special
        ids = self._mixed_ids(written, markup, first=False)
        return ids + self.ends[:1] * (ids[-1] not in self.ends)

    def server_input(self, prompt: Prompt, prefix: str) -> str | list[int]:
        """The same as text; but as ids where a server would read others, such as a user's control token."""
        ids = self.input_ids(prompt, prefix)
        start = self.tokenizer.bos_token if self._leading else ""  # a server adds its own
        text = self.template.prompt(prompt).removeprefix(start) + self.template.begun(prompt, prefix)
        return text if self._leading + self._markup_ids(text) == ids else ids

    def decode(self, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self._silent]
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

    def joined(self, turns: Iterable[tuple[Sequence[int], Sequence[int]]]) -> list[list[Sequence[int]]]:
        """From what an agent read and wrote in each turn, to sequences with a step for each turn, in order.

        A new sequence begins where the template has rewritten an earlier turn. It is cut at line breaks,
        so that the tree still holds only once what they share.
        """
        sequences: list[list[Sequence[int]]] = []
        so_far: tuple[int, ...] = ()
        for read, wrote in turns:
            if so_far and tuple(read[: len(so_far)]) == so_far:
                sequences[-1] += filter(None, [Context(read[len(so_far) :])])
            else:
                first, *lines = self.lines(tuple(read))
                sequences.append([first, *map(Context, lines)])
            sequences[-1].append(tuple(wrote))
            so_far = (*read, *wrote)
        return sequences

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

    def _ids(self, prompt: Prompt, reply: str) -> list[int]:
        ids = start = self.prompt_ids(prompt)
        if reply:
            plain = self.tokenizer.chat_template and not self._control.search(self._markup.sub("", reply))
            ids = self._markup_ids(self.template.prompt(prompt) + reply) if plain else []
            if ids[: len(start)] != start:  # or a token would span both, and the policy could not sample it
                ids = start + self._mixed_ids(reply, self._markup, first=False)
        require_rows([*ids, *self.ends[:1]], self._rows, self.tokenizer)
        return ids

    def _mixed_ids(self, text: str, markup: re.Pattern[str], first: bool) -> list[int]:
        """Only what `markup` matches can give special tokens."""
        ids, position = list[int](), 0
        for found in [*markup.finditer(text), None]:
            piece = text[position : found and found.start()].replace(_HIDDEN, "")
            ids += text_ids(self.tokenizer, piece) if first and not position else self._later_ids(piece)
            if found:
                ids, position = ids + self._later_ids(found[0], special=True), found.end()
        return ids

    def _later_ids(self, text: str, special: bool = False) -> list[int]:
        """SentencePiece puts a space before any text. A digit takes that, and is cut off."""
        digit = text_ids(self.tokenizer, "0")
        lead_in = "0" if len(digit) > 1 else ""
        ids = self._markup_ids(lead_in + text) if special else text_ids(self.tokenizer, lead_in + text)
        return ids[len(digit) :] if lead_in else ids

    def _markup_ids(self, text: str) -> list[int]:
        return list(
            self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)
        )


def _turn_end(closing: str, added: dict[str, int], configured: list[int]) -> tuple[str, list[int]]:
    """Of the text after a reply: what comes before the token that ends the turn, and that token, if any."""
    tokens, position, found = _any_of(added), len(closing) - len(closing.lstrip()), list[re.Match[str]]()
    while token := tokens.match(closing, position):
        found, position = [*found, token], token.end()
    known = (one for one in found if added[one[0]] in configured or marks.END.fullmatch(one[0]))
    end = next(known, found[0] if found else None)
    return (closing[: end.start()], [added[end[0]]]) if end else ("", [])


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
