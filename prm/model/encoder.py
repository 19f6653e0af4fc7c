"""The one encoder, shared by training, evaluation and serving."""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import count, pairwise, takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from prm.errors import InputError
from prm.model.config import Template
from prm.records import Segment, is_run, is_step
from prm.text.messages import TOOLS, Prompt, as_messages, in_call_order, prompt_text
from prm_kernels import Context

_DIGIT = "0"


def text_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Token ids of users' text, in which a special token's spelling stays text."""
    return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The start token, if this tokeniser puts one before text."""
    start = [tokenizer.bos_token_id]
    return start if tokenizer.encode("")[:1] == start else []


def require_rows(ids: Iterable[int], rows: int, tokenizer: PreTrainedTokenizerBase) -> None:
    if (token := max(ids, default=0)) >= rows:
        raise InputError(
            f"The token {tokenizer.convert_ids_to_tokens(token)} was added to the tokeniser, but the model "
            "has no embedding for it. Call resize_token_embeddings on the model, and save it again."
        )


class _Frame(NamedTuple):
    """What goes around a user's text: ids, and nearer to it text that is tokenised along with it."""

    opening: list[int]
    before: str
    after: str
    closing: list[int]


class Encoder:
    """Each segment is tokenised alone, so a step's ids never depend on its neighbours."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: Template, rows: int = sys.maxsize
    ) -> None:
        """`rows` is the number of the model's embeddings."""
        self.tokenizer, self.template, self.rows = tokenizer, template, rows
        self._leading = leading_ids(tokenizer) if template.leading else []
        self._step_end = self._template_ids(template.step_end)
        self.end = tuple(self._template_ids(template.end))  # a finished response's last segment
        running = template.tokenise in ("joined", "sampled")
        self._prompt = self._frame(template.prompt_start, template.prompt_end, template.tokenise != "apart")
        self._first = self._frame(template.first_step_start, template.step_end, running)
        self._later = self._frame(template.later_step_start, template.step_end, running)
        # SentencePiece puts a space before any text. In running text, a digit takes that and is cut off.
        digit = text_ids(tokenizer, _DIGIT)
        self._lead_in = digit if running and len(digit) > 1 else []

    @property
    def fixed_ids(self) -> tuple[list[int], list[int], list[int]]:
        """Of a template that is tokenised apart: the ids before the prompt, after it, and after a step."""
        return self._leading + self._prompt.opening, self._prompt.closing, self._step_end

    def encode(
        self, prompt: Prompt, segments: Sequence[Segment], finished: bool = False
    ) -> list[tuple[int, ...]]:
        """The prompt's ids, those of each segment, and perhaps the end. A step is read at its last token."""
        opening, earlier = self._opening(prompt, is_run(segments))
        scored = [*[False] * len(earlier), *map(is_step, segments)]
        segments = in_call_order([*earlier, *segments])
        frames = [self._prompt, self._first, *[self._later] * len(segments)]
        lead_in = _DIGIT if self._lead_in else ""
        pieces = [[self._prompt.before + opening + self._prompt.after]]
        numbers, held = count(1), ""
        for one, frame in zip(segments, frames[1:], strict=False):
            said = self._step_text(next(numbers), one) if isinstance(one, str) else one.entry
            text = lead_in + held + frame.before + said + frame.after
            if self.template.tokenise == "sampled":
                text = text.removesuffix(held := self._joining_next(text, lead_in))
            pieces.append(text.split("\n") if self.template.tokenise == "lines" else [text])
        ids = iter(
            self.tokenizer(
                [text for texts in pieces for text in texts],
                add_special_tokens=False,
                split_special_tokens=True,
                return_attention_mask=False,
                verbose=False,
            )["input_ids"]
        )
        # A tree has no empty segment, which an empty prompt in a bare template would be.
        first = (*self._leading, *self._prompt.opening, *next(ids), *self._prompt.closing)
        blank = self._step_end or self._template_ids("\n")
        encoded = [first or tuple(blank)]
        for is_scored, texts, frame in zip(scored, pieces[1:], frames[1:], strict=False):
            body = [token for _ in texts for token in (*next(ids)[len(self._lead_in) :], *frame.closing)]
            encoded.append((tuple if is_scored else Context)((*frame.opening, *body) or blank))
        if finished and self.end:
            closing = text_ids(self.tokenizer, lead_in + held)[len(self._lead_in) :] if held else ()
            encoded.append((*closing, *self.end))
        require_rows((max(one, default=0) for one in (*encoded, self.end)), self.rows, self.tokenizer)
        return encoded

    def steps_of(self, response: str, spans: Sequence[tuple[int, int]]) -> list[str]:
        """A model that reads line by line also gets the blank lines and spaces around each step."""
        if self.template.tokenise != "lines":
            return [response[start:stop] for start, stop in spans]
        steps, start = [], 0
        for (_, stop), (following, _) in pairwise([*spans, (len(response), 0)]):
            rest, line_break, _ = response[stop:following].partition("\n")
            steps.append(response[start:stop] + rest)
            start = stop + len(rest + line_break)
        return steps

    def _joining_next(self, text: str, lead_in: str) -> str:
        """The end of a step that makes one token with the separator, as a full stop does in many tokenisers.

        It goes to the next segment, so that a step's ids still do not depend on what follows.
        """
        alone = text_ids(self.tokenizer, text)
        followed = text_ids(self.tokenizer, text + self.template.later_step_start)
        same = next((n for n, (a, b) in enumerate(zip(alone, followed, strict=False)) if a != b), len(alone))
        tail = str(self.tokenizer.decode(alone[same:], clean_up_tokenization_spaces=False))
        return tail if text.endswith(tail) and len(tail) < len(text) - len(lead_in) else ""

    def _opening(self, prompt: Prompt, of_run: bool) -> tuple[str, Sequence[Segment]]:
        """The first segment's text, and the rest of the prompt. A run's tools and rules stand alone.

        They are long and the same in every run, so the tree then holds them once.
        """
        if not of_run:
            return self._prompt_text(prompt), []
        messages = as_messages(prompt)
        rules = len(list(takewhile(lambda one: one.role in (TOOLS, "system", "developer"), messages))) or 1
        return "\n".join(one.entry for one in messages[:rules]), messages[rules:]

    def _prompt_text(self, prompt: Prompt) -> str:
        if not (self.template.system or isinstance(prompt, str)):
            prompt = [message for message in prompt if message.role != "system"]
        return prompt_text(prompt).lstrip() if self.template.trimmed else prompt_text(prompt)

    def _step_text(self, number: int, step: str) -> str:
        if self.template.trimmed:
            step = step.rstrip() if number == 1 else step.strip()  # the first shares the prompt's message
        if self.template.numbered and not re.match(r"Step \d+:", step):
            return f"Step {number}: {step}"
        return step

    def _frame(self, start: str, end: str, running: bool) -> _Frame:
        before = after = ""
        if running:
            special = [
                token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special
            ]
            pattern = "|".join(map(re.escape, special)) or "(?!)"
            before, after = re.split(pattern, start)[-1], re.split(pattern, end)[0]
        opening, closing = start.removesuffix(before), end.removeprefix(after)
        return _Frame(self._template_ids(opening), before, after, self._template_ids(closing))

    def _template_ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))
