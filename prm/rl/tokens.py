"""Putting step rewards on a trainer's own tokens, whatever tokeniser the PRM has."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from prm.errors import InputError
from prm.scoring import Scored
from prm.text import marks

_UNFINISHED = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Turn(NamedTuple):
    """Tokens that the policy wrote in one go."""

    start: int
    stop: int
    text: str
    closed: bool  # by an end token


class TokenisedResponse:
    """A response as the policy sampled it. Score its `text`; nothing is ever tokenised again.

    `tokenizer` is the policy's, from transformers. Its start, end and padding tokens are not in the text.
    `mask` is 0 at tokens that the policy did not write, such as a tool's output, and those are left out too.
    """

    def __init__(self, tokenizer: Any, token_ids: Iterable[int], mask: Iterable[int] | None = None) -> None:
        self.ids = ids = [int(token) for token in token_ids]
        self.mask = [True] * len(ids) if mask is None else list(map(bool, mask))
        if len(self.mask) != len(ids):
            raise InputError(
                f"A response has {len(ids)} token ids, but its mask has {len(self.mask)} entries."
            )
        silent = {
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
            tokenizer.pad_token_id,
            tokenizer.unk_token_id,
        }
        added = tokenizer.added_tokens_decoder
        self.text, self.turns = "", list[Turn]()
        self._positions, self._lengths = list[int](), list[int]()
        for start, stop in _runs_of_ones(self.mask):
            # A turn may end with another token than the tokeniser's own.
            last = ids[stop - 1]
            closed = last in silent or bool(last in added and marks.END.fullmatch(added[last].content))
            positions = [at for at in range(start, stop - closed) if ids[at] not in silent]
            text, lengths = _decoded(tokenizer, [ids[at] for at in positions])
            self.turns.append(Turn(start, stop, text, closed))
            self.text += "\n\n" if self.text and positions else ""
            self._positions += positions
            self._lengths += [len(self.text) + length for length in lengths]
            self.text += text

    def step_ends(self, result: Scored) -> list[int]:
        """For each step, the position of the token that completes its last character."""
        if not result.spans or result.spans[-1][1] > len(self.text):
            raise InputError(
                "The scores are not of this response. Score this response's `text`, given as `response`, "
                "and use that result."
            )
        return [self._positions[bisect_left(self._lengths, stop)] for _, stop in result.spans]

    def rewards(self, result: Scored) -> list[float]:
        """One for each token: a step's score at its end, and 0 elsewhere. Of two there, the lower counts."""
        at: dict[int, float] = {}
        for position, score in zip(self.step_ends(result), result.step_rewards, strict=True):
            at[position] = min(score, at.get(position, score))
        return [at.get(position, 0.0) for position in range(len(self.ids))]


def _runs_of_ones(mask: list[bool]) -> Iterator[tuple[int, int]]:
    edges = [at for at, (before, here) in enumerate(pairwise([False, *mask, False])) if before != here]
    return zip(edges[::2], edges[1::2], strict=True)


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
