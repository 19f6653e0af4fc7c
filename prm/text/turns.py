"""Where a thinking model turns back on itself, or tries another way."""

import re
from collections.abc import Iterator

# A step that has no turn for so many characters ends at the next blank line, or a policy could avoid cuts.
LONGEST_STEP = 1500

_WORDS = (
    "(?:(?:But|Oh|Ah|No|Okay|OK),? )?(?:[Ww]ait|[Hh]old on|[Aa]ctually|[Hh]mm{1,4})"
    "|Alternatively|Oops|On second thought|Another (?:way|approach)"
    "|Let(?: me|['\u2019]s) (?:double[- ]check|re-?check|check|verify|reconsider|try (?:again|another))"
)
# What follows the words must be there already, so that no later text takes a cut back.
_TURN = (
    rf"\*{{0,2}}(?=[A-Z])(?:{_WORDS})(?=[\s,.!:;*\u2026\u2014])"
    r"|(?:等等|等一下|不对|换个思路)[\uff0c,\uff01\u3002]"
)
_STARTS = re.compile(rf"\s*(?:{_TURN})")
_CUTS = re.compile(
    rf"(?:(?<=\n)|(?<=[.!?\u2026] )|(?<=[\u3002\uff01\uff1f]))(?=(?:{_TURN}))|(?P<blank>\n[^\S\n]*\n)"
)


def is_turn(step: str) -> bool:
    return bool(_STARTS.match(step))


def turn_breaks(text: str) -> Iterator[re.Match[str]]:
    """Before each sentence that begins with a turn. Each is decided by the text up to its first words."""
    last = 0
    for found in _CUTS.finditer(text):
        if not found["blank"] or found.start() - last >= LONGEST_STEP:
            last = found.end()
            yield found
