"""Reading a critic's verdict, so that the text under judgement cannot supply it.

That text is disarmed before the critic sees it, and a box that the reply copies from it does not count.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from prm.policies.base import Token
from prm.text import marks

# `boxed{-1}`, also as `boxed{\text{-1}}` or `boxed{**Yes**}`. Any other box matches without a `word`.
_BOX = re.compile(
    r"\\?boxed\s{0,8}\{(?:[\s$*]{0,8}(?P<font>\\(?:text|math)[a-z]{0,4}\{)?\s{0,8}"
    r"(?P<word>[-\u2212]? ?[0-9]{1,6}|[A-Za-z]{1,12})\s{0,8}(?(font)\})[\s$*.]{0,8}\}|[^{}\n]{0,200}\}?)"
)
# What frames a question or a reply, in any layout.
_TAG = re.compile(r"<(?=\s{0,8}/?\s{0,8}(?:paragraph|context|analyze|verify|output)[\W_])", re.IGNORECASE)
_HEADING = re.compile(r"\[(Math Problem|Solution|Code Output)\]", re.IGNORECASE)
CLOSING = re.compile(r"Is the solution correct\?[\s*]{0,8}(?:(?P<word>yes|no)\b)?", re.IGNORECASE)
_QUOTING = re.compile(
    r"""(?:["'`\u201c\u2018]|(?:^|\n)>[^\n]*|\b(?:says|states|claims|writes|reads|contains|with):?)[\s$]*\Z"""
)
# So many characters beside a box, the same as in the judged text, make it a quotation.
_QUOTED_CHARACTERS = 16
_PASSING = ("-1", "yes", "correct")


class Said(NamedTuple):
    """Something that has the form of a verdict."""

    word: str  # in lower case; empty if it holds no plain word or number
    start: int  # of the word
    stop: int


def _word(found: re.Match[str]) -> str:
    return _plain(found["word"] or "")


def _plain(text: str) -> str:
    return "".join(text.split()).lower().replace("\u2212", "-")


def _boxes(text: str) -> Iterator[re.Match[str]]:
    """Those inside another too."""
    position = 0
    while found := _BOX.search(text, position):
        position = found.start() + 2
        yield found


def disarmed(text: str, verdicts: Collection[str]) -> str:
    """As the critic gets it. Only what could pass for a control token, a tag or a verdict is respelled."""

    def box(opening: re.Match[str]) -> str:
        found = _BOX.match(text, opening.start())
        return r"\fbox" if found and _word(found) in verdicts else opening[0]

    text = marks.defused(re.sub(r"\\?boxed", box, text))
    text = marks.THINKING.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", text)
    text = CLOSING.sub(lambda question: question[0].replace("?", " ?"), text)
    return _HEADING.sub(r"(\1)", _TAG.sub("&lt;", text))


class Judged:
    """The text under judgement. It tells a reply's own verdicts from those that the reply quotes."""

    def __init__(self, parts: Iterable[str], verdicts: Collection[str]) -> None:
        text = "\n".join(parts)
        self._verdicts, self._text = verdicts, _plain(text)
        self._words = {_word(found) for found in [*_boxes(text), *CLOSING.finditer(text)]}
        # Those with words of their own, which a reply would not write by chance.
        self._lines = {
            _plain(line)
            for line in text.splitlines()
            if (rest := _BOX.sub("", line)) != line and re.search(r"\w", rest)
        }

    def boxes(self, reply: str) -> list[Said]:
        return self._own(_boxes(reply), reply)

    def closings(self, reply: str) -> list[Said]:
        return self._own(CLOSING.finditer(reply), reply)

    def last_box(self, reply: str, in_thinking: bool = False) -> Said | None:
        """None unless it holds a verdict that is surely the reply's own."""
        said = reply if in_thinking else marks.after_thinking(reply)
        start = reply.rfind(said)
        boxes = [one for one in self.boxes(reply) if start <= one.start < start + len(said)]
        if not boxes or (last := boxes[-1]).word not in self._verdicts:
            return None
        # An earlier box must not stand in for a fault that only looks like a quotation.
        if self.silenced(said) not in (None, last.word):
            return None
        # A second thought that agrees with the judged text may be a quotation.
        rivals = {one.word for one in boxes if one.word in self._verdicts} - {last.word}
        return None if rivals and last.word in self._words else last

    def silenced(self, reply: str) -> str | None:
        """The fault that a reply ends by finding, if the judged text has the same box."""
        words = [None, *map(_word, _boxes(reply))]
        word = "incorrect" if "incorrect" in words else words[-1]  # ThinkPRM goes on after a fault
        return word if word in self._words and word in self._verdicts and word not in _PASSING else None

    def _own(self, candidates: Iterable[re.Match[str]], reply: str) -> list[Said]:
        return [
            Said(_word(one), *one.span("word" if one["word"] else 0))
            for one in candidates
            if not self._quoted(one, reply)
        ]

    def _quoted(self, found: re.Match[str], reply: str) -> bool:
        if (word := _word(found)) not in self._words:
            return False
        if word not in self._verdicts:  # such as the solution's answer
            return _plain(found[0]) in self._text
        lead, own = reply[max(0, found.start() - 200) : found.start()], _plain(found[0])
        before, after = _plain(lead), _plain(reply[found.end() : found.end() + 200])
        windows = (
            before[len(before) - left :] + own + after[: _QUOTED_CHARACTERS - left]
            for left in range(
                max(0, _QUOTED_CHARACTERS - len(after)), min(len(before), _QUOTED_CHARACTERS) + 1
            )
        )
        near = before[-_QUOTED_CHARACTERS:] + own + after[:_QUOTED_CHARACTERS]
        return bool(
            _QUOTING.search(lead)
            or any(window in self._text for window in windows)
            or any(own in line and line in near for line in self._lines)
        )


def chances(tokens: Sequence[Token], said: Said, verdicts: Collection[str]) -> dict[str, float] | None:
    """Each verdict's probability where the reply gave its own; `said` is a place in the tokens' joined text.

    A verdict may take several tokens. At each, the likeliest others lead to other verdicts, or to none.
    """
    text, stop = "".join(token.text for token in tokens), 0
    found, path, informed = defaultdict[str, float](float), 1.0, False
    for token in tokens:
        start, stop = stop, stop + len(token.text)
        if stop < said.start or start > said.stop or not token.text:
            continue
        odds = [(other, math.exp(min(logprob, 0))) for other, logprob in token.alternatives]
        if not all(math.isfinite(chance) for _, chance in odds):
            return None
        informed |= len(odds) > 1 and stop > said.start and start < said.stop
        lead, written = _plain(text[start : said.start]), text[said.start : start]
        own = max((chance for other, chance in odds if other == token.text), default=None)
        for other, chance in odds:
            if other != token.text and _plain(other).startswith(lead):
                begun = _plain(written + other)[len(lead) :]
                # Some tokenisers join a minus sign to the brace, so a lone brace begins every other verdict.
                if begun or (lead and stop > said.start):
                    for verdict in (led_to := _led_to(begun, said.word, verdicts)):
                        found[verdict] += path * chance / len(led_to)
        # A sampled token that is not listed is rarer than any that is.
        path *= min((chance for _, chance in odds), default=1.0) if own is None else own
    found[said.word] += path
    total = sum(found.values())
    return {word: chance / total for word, chance in found.items()} if informed and total else None


def _led_to(begun: str, own: str, verdicts: Collection[str]) -> list[str]:
    if (word := begun.rstrip("}$*.")) in verdicts:
        return [word]
    return [verdict for verdict in verdicts if verdict.startswith(begun) and verdict != own]
