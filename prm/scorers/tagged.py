"""Input that marks its steps with a tag, as vLLM's clients send it. Nowhere else is a marker searched for."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from prm.io.formats.labelled import question_and_rest
from prm.records import Message, Prompt, prompt_text
from prm.scoring import MAX_STEPS, Failed, Failure, Item
from prm.text.steps import trimmed
from prm.text.transcripts import last_exchange, plain

if TYPE_CHECKING:
    from prm.scorers.local import Encoded, Scorer

TAGS = ("<extra_0>", "ки")


@dataclass(frozen=True)
class Tagged:
    content: str | list[int] | list[Message]  # text, the served model's token ids, or messages
    tag: str | None

    @property
    def prompt(self) -> str:
        """Near enough to route by."""
        if isinstance(self.content, str):
            return prompt_text((last_exchange(self.content) or [self.content[:200]])[0])
        messages = [part for part in self.content if isinstance(part, Message)]
        return repr(messages[:-1] if messages else self.content[:64])

    def encode(self, scorer: "Scorer") -> "Encoded | Failed":
        """A model whose own marker is the tag reads the input as it is. Any other gets its own template."""
        tokenizer, step_end = scorer.encoder.tokenizer, scorer.spec.template.step_end
        native = step_end == (self.tag or TAGS[0]) and step_end in tokenizer.get_added_vocab()
        ids = (
            [part for part in self.content if isinstance(part, int)] if isinstance(self.content, list) else []
        )
        messages = (
            [] if isinstance(self.content, str) else [m for m in self.content if isinstance(m, Message)]
        )
        text = self.content if isinstance(self.content, str) else "".join(m.text for m in messages)
        if failed := scorer.beyond_reading(len(text) or len(ids)):
            return failed
        try:
            text.encode()
            if not all(0 <= token < min(len(tokenizer), scorer.encoder.rows) for token in ids):
                raise ValueError("a token id is outside the vocabulary")
            if native:
                chat = [message.model_dump() for message in messages]
                text = tokenizer.apply_chat_template(chat, tokenize=False) if chat else text
                return _cut(scorer, ids or tokenizer.encode(text, verbose=False))
            return scorer.encode(self._item(tokenizer.decode(ids) if ids else text, messages))
        except ValueError as error:
            cause = "it holds half of a surrogate pair" if isinstance(error, UnicodeError) else str(error)
            return Failed(error=Failure(code="invalid_text", message=f"Cannot read the input: {cause}."))

    def _item(self, text: str, messages: list[Message]) -> Item:
        tag = self.tag or next((tag for tag in TAGS if tag in text), TAGS[0])
        if not any(tag in part for part in [message.text for message in messages] or [text]):
            return Item(prompt="", steps=[])
        if any(tag in message.text for message in messages[:-1]):
            raise ValueError("only the last message may hold step tags")
        prompt: Prompt = [message for message in messages[:-1] if message.role != "system"]
        solution = text = messages[-1].text if messages else text
        if not prompt:  # the problem ends before the first tag, so that every tag gets its row
            head = text[: text.index(tag)]
            prompt, start = last_exchange(head) or question_and_rest(head, len(head))
            prompt, solution = plain(prompt) if isinstance(prompt, str) else prompt, start + text[len(head) :]
        if solution.count(tag) > MAX_STEPS:
            raise ValueError(f"it has over {MAX_STEPS} steps")
        return Item(prompt=prompt, steps=list(map(trimmed, solution.split(tag)[:-1])))


def _cut(scorer: "Scorer", ids: list[int]) -> "Encoded | Failed":
    from prm.scorers.local import Encoded

    _, prompt_end, (marker,) = scorer.encoder.fixed_ids
    stops = [stop for stop, token in enumerate(ids, 1) if token == marker]
    if not stops:
        return scorer.encode(Item(prompt="", steps=[]))
    if stops[0] == 1:
        raise ValueError("it begins with a step's tag")
    # Any cut gives the same scores; one at the last turn's start lets candidates share their problem.
    turns = [at for at in range(1, stops[0]) if ids[at] in prompt_end[:1]]
    cuts = [0, turns[-1] if turns else 1, *stops]
    return scorer.within_context(Encoded([tuple(ids[a:b]) for a, b in pairwise(cuts)], None))
