"""Input that marks its steps with a tag, as vLLM's clients send it. Nowhere else is a marker searched for."""

from dataclasses import dataclass

from prm.io.formats.labelled import question_and_rest
from prm.scoring import MAX_STEPS, Failed, Item
from prm.text.messages import Message, Prompt, prompt_text
from prm.text.steps import trimmed
from prm.text.transcripts import last_exchange, plain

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
        return repr(self.messages[:-1] if self.messages else self.content[:64])

    @property
    def messages(self) -> list[Message]:
        return (
            [] if isinstance(self.content, str) else [one for one in self.content if isinstance(one, Message)]
        )

    @property
    def characters(self) -> int:
        return len(str(self.content))

    def item(self) -> Item | Failed:
        """The problem and the tagged steps, for a model to put into its own template."""
        try:
            return self._item(self.content if isinstance(self.content, str) else "", self.messages)
        except ValueError as error:
            return Failed.of("invalid_text", f"Cannot read the input: {error}.")

    def _item(self, text: str, messages: list[Message]) -> Item:
        text = text or "".join(message.text for message in messages)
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
