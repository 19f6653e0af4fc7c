"""Putting step rewards on a trainer's own tokens, whatever tokeniser the PRM has."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from prm.data.steps import THINK_CLOSE, THINK_OPEN
from prm.errors import InputError
from prm.scoring import Scored

_UNFINISHED = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class TokenisedResponse:
    """A response as the policy sampled it. Score its `text`; nothing is ever tokenised again.

    `tokenizer` is the policy's, from transformers. Of special tokens, only think tags are in the text.
    """

    def __init__(self, tokenizer: Any, token_ids: Iterable[int]) -> None:
        ids = [int(token) for token in token_ids]
        added, think = tokenizer.added_tokens_decoder.items(), (THINK_OPEN, THINK_CLOSE)
        special = {number for number, token in added if token.special and token.content not in think}
        self._size = len(ids)
        self._positions = [position for position, token in enumerate(ids) if token not in special]
        self.text, self._lengths = _decoded(tokenizer, [ids[position] for position in self._positions])

    def step_ends(self, result: Scored) -> list[int]:
        """For each step, the position of the token that completes its last character."""
        if not result.spans or result.spans[-1][1] > len(self.text):
            raise InputError("The result is not of this response: score its `text` as a `response`.")
        return [self._positions[bisect_left(self._lengths, stop)] for _, stop in result.spans]

    def rewards(self, result: Scored) -> list[float]:
        """One for each token: a step's score at its end, and 0 elsewhere. Of two there, the lower counts."""
        at: dict[int, float] = {}
        for position, score in zip(self.step_ends(result), result.step_rewards, strict=True):
            at[position] = min(score, at.get(position, score))
        return [at.get(position, 0.0) for position in range(self._size)]


def _decoded(tokenizer: Any, ids: list[int]) -> tuple[str, list[int]]:
    """The text, and how many of its characters are complete after each token.

    Each token is decoded after the one before, since SentencePiece drops a space at the start, and along with
    those that end a character that it begins.
    """

    def decode(start: int, stop: int) -> str:
        return str(tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False))

    pieces: list[str] = []
    lengths: list[int] = []
    context = done = length = 0
    for stop in range(1, len(ids) + 1):
        new = decode(context, stop)[len(decode(context, done)) :]
        if new.endswith(_UNFINISHED) and stop - done < 4 * _LONGEST_CHARACTER and stop < len(ids):
            lengths.append(max([*lengths[-1:], length + len(new.rstrip(_UNFINISHED))]))
            continue
        pieces.append(new)
        length += len(new)
        lengths.append(length)
        context, done = done, stop
    return "".join(pieces), lengths
