"""Cutting free text into steps, and joining steps again."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, pairwise
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer, PlainValidator

from prm.errors import InputError, PRMError
from prm.settings import ByContent
from prm.text import marks
from prm.text.turns import turn_breaks
from prm.user_code import code_digest, code_name, load_code

Span = tuple[int, int]

# Code or display math that is longer is cut like other text, so that one stray mark costs little.
LONGEST_BLOCK = 2000

_BREAKS = {
    # What a pattern matches belongs to no step.
    "tags": re.compile(
        r"<Analysis>\s*(?:\[(?=\s*(?:<|\Z)))?|(?:(?<=</Step>)\s*\])?</Analysis>"
        r"|</?(?:Step(?: ?\d+)?|Final Answer)>",
        re.IGNORECASE,
    ),
    "numbered": re.compile(r"^(?=[ \t#*]*+Step \d+\**[:.)])", re.IGNORECASE | re.MULTILINE),
    "paragraphs": re.compile(r"\n[^\S\n]*\n"),
    "lines": re.compile(r"\n"),
}
# The finest cut, whatever the text looks like, so that no choice of layout gives fewer steps.
_AUTO = re.compile(rf"{_BREAKS['tags'].pattern}|\n", re.IGNORECASE)
_OPENING = re.compile(
    r"^[ \t]*(?P<fence>`{3,}+(?![^\n]*`)|~{3,})|(?<!\\)(?:\$\$|\\\[|\\begin\{(?P<name>[A-Za-z]+\*?)\})",
    re.MULTILINE,
)
_ANSWER_MARK = re.compile(rf"^[ \t]*(?:{marks.ANSWER_OPEN}|{marks.ANSWER_CLOSE})[ \t\r]*$", re.M | re.I)
_TEXT_IN_MATH = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})?")
_PROSE = re.compile(r"\b[A-Za-z]{2,} [a-z]+ [a-z]{2,}\b|\S[^\S\n]*\n[^\S\n]*\n\s*\S")


_BUILT_IN = re.compile(rf"(auto|turns|{'|'.join(_BREAKS)})(:[1-9][0-9]{{0,5}})?")
# What label files and checkpoints call the user's own rule. Opening them must run no code.
CUSTOM = "custom"


def split_name(rule: object) -> str:
    return rule if isinstance(rule, str) and _BUILT_IN.fullmatch(rule) else CUSTOM


def _kind(rule: object) -> str:
    return split_name(rule).partition(":")[0]


def _check_name(name: str) -> str:
    if name != split_name(name):
        raise ValueError(
            f"{name!r} is not auto, turns, {', '.join(_BREAKS)}, or one with a limit like paragraphs:16"
        )
    return name


def _check_rule(rule: Any) -> Any:
    return rule if callable(rule) or re.fullmatch(r"[\w.]+:[^\W\d]\w*", str(rule)) else _check_name(str(rule))


def _identity(rule: Any) -> str:
    return rule if rule == split_name(rule) else f"{CUSTOM} {code_digest(rule)}"


# A kind of break, and perhaps the most steps that a text may have: `lines`, `paragraphs:16`.
SplitName = Annotated[str, AfterValidator(_check_name)]
# That, or the user's function from a response to its steps, which may be named as `module:function`.
SplitRule = Annotated[
    str | Callable[[str], Sequence[str]],
    PlainValidator(_check_rule),
    PlainSerializer(code_name, when_used="json"),
    ByContent(_identity),
]


def step_spans(text: str, rule: SplitRule) -> list[Span]:
    """Each step's character range, with its indent but no other white space or marks around it."""
    kind, _, limit = split_name(rule).partition(":")
    if kind == CUSTOM:
        return _own_spans(marks.without_end(text), rule)
    found, start, thought, text = list[Span](), 0, 0, marks.without_end(text)
    now = kind  # a chat template may have opened the thinking, so only a closing mark shows that it is over
    for mark, after, opens in marks.thinking_marks(text):
        found += _spans(text, start, mark, now)
        start, thought = after, thought if opens else len(found)
        now = "paragraphs" if kind == "turns" and not opens else kind
    found += _spans(text, start, len(text), now)
    thinking, rest = found[:thought], found[thought:]
    if not limit or len(thinking) + len(rest) <= int(limit):
        return thinking + rest
    if thinking and rest and int(limit) > 1:
        return _merged(thinking, int(limit) - 1) + _merged(rest, max(1, int(limit) - len(thinking)))
    return _merged(thinking + rest, int(limit))


def split_steps(text: str, rule: SplitRule) -> list[str]:
    return [text[start:stop] for start, stop in step_spans(text, rule)]


def join_steps(steps: Iterable[str], rule: SplitRule) -> str:
    """The steps as a prefix to continue: the last one is followed by the separator too."""
    forms = {"tags": "<Step>{}</Step>\n"} | dict.fromkeys(("paragraphs", "turns", "auto"), "{}\n\n")
    form = forms.get(_kind(rule), "{}\n")
    return "".join(map(form.format, steps))


def pause_mark(rule: SplitRule) -> str:
    """Text that a policy writes at the end of every step but the last, and perhaps elsewhere."""
    return {"tags": "</Step>", "numbered": "Step", "paragraphs": "\n\n"}.get(_kind(rule), "\n")


def step_end(text: str, start: int, rule: SplitRule, more: bool) -> int | None:
    """Where to go on from after the first step that reaches past `start`; None if no step follows it.

    With `more`, the text is unfinished, and it is enough that a step could begin next.
    """
    unlimited, sequel = rule if _kind(rule) == CUSTOM else _kind(rule), ""
    if more:  # closing any code or display math shows that a break inside it is none
        openings = list(_OPENING.finditer(text))
        names = dict.fromkeys(found["name"] for found in openings if found["name"])
        fences = dict.fromkeys(found["fence"] for found in openings if found["fence"])
        sequel = " 1: x\\]" + "".join(rf"\end{{{name}}}" for name in names) + "$$"
        sequel += "".join(f"\n{fence}" for fence in fences)
    starts = [first for first, stop in step_spans(text + sequel, unlimited) if stop > start]
    return len(text[: starts[1]].rstrip(" \t")) if len(starts) > 1 else None


def trimmed(step: str) -> str:
    """Without the white space around it, but for its indent."""
    return step[slice(*_trimmed(step, 0, len(step)))]


def _own_spans(text: str, rule: SplitRule) -> list[Span]:
    if rule == CUSTOM:
        raise InputError(
            "This PRM was trained on steps that were cut by a function of your own. Give that function "
            "again as `split`, or give each response as a list of `steps`."
        )
    function, spans, stop = load_code(rule), [], 0
    try:
        if isinstance(steps := function(text), str):
            raise TypeError("it must return a list of steps")
        for step in filter(str.strip, steps):
            if (start := text.find(step, stop)) < 0:
                raise ValueError(
                    f"{step[:60]!r} is not the next part of the text; steps must be left unchanged"
                )
            spans.append(_trimmed(text, start, stop := start + len(step)))
    except Exception as error:
        raise PRMError(f"The split {code_name(rule)} failed on {text[:60]!r}: {error!r}") from error
    return spans


def _spans(text: str, start: int, stop: int, kind: str) -> list[Span]:
    part = text[start:stop]
    if kind == "turns":  # a block that closes later would take cuts back
        breaks = [found.span() for found in turn_breaks(part)]
    else:
        edges = [edge for block in _blocks(part) for edge in block]
        inner = len(part) - len(part.lstrip()), len(part.rstrip())
        cuts = [
            *(_AUTO if kind == "auto" else _BREAKS[kind]).finditer(part, *inner),
            *_ANSWER_MARK.finditer(part),
        ]
        breaks = sorted(found.span() for found in cuts if bisect_right(edges, found.start()) % 2 == 0)
    pieces = (
        _trimmed(text, start + a, start + b) for (_, a), (b, _) in pairwise([(0, 0), *breaks, (len(part), 0)])
    )
    return [(a, b) for a, b in pieces if a < b]


def _trimmed(text: str, start: int, stop: int) -> Span:
    piece = text[start:stop]
    first, last = stop - len(piece.lstrip()), start + len(piece.rstrip())
    line = start + len(text[start:first].rstrip(" \t"))
    # One space before the whole text comes from the prompt's wording, or from the tokeniser.
    indented = text[line - 1] == "\n" if line else text[:first] != " "
    return line if indented and first < last else first, last


def _blocks(text: str) -> Iterator[Span]:
    """Code fences and display math. A mark that is not closed soon, or not in its turn, is plain text."""
    position = 0
    while found := _OPENING.search(text, position):
        start = position = found.end()
        if fence := found["fence"]:
            closing = re.compile(rf"^[ \t]*{fence}{fence[0]}*(?P<language>[^\n`]*)$", re.MULTILINE)
            if (end := closing.search(text, start)) and not end["language"].strip():
                position = end.end()
        else:
            closer = rf"\end{{{found['name']}}}" if found["name"] else found[0].replace("[", "]")
            again = text.find(found[0], start, start + LONGEST_BLOCK) if closer != found[0] else -1
            stop = text.find(closer, start, start + LONGEST_BLOCK if again < 0 else again)
            if stop >= 0 and not _is_prose(text, start, stop, closer):
                position = stop + len(closer)
        if start < position <= start + LONGEST_BLOCK:
            yield found.start(), position


def _is_prose(text: str, start: int, stop: int, closer: str) -> bool:
    """Whether two marks only seem to enclose math."""
    if "\n" not in (inside := text[start:stop]) or closer.startswith(r"\end"):
        return False
    next_pair = closer == "$$" and "$$" in text[stop + 2 : stop + LONGEST_BLOCK].partition("\n")[0]
    return next_pair or bool(_PROSE.search(_TEXT_IN_MATH.sub("1", inside)))


def _merged(spans: list[Span], limit: int) -> list[Span]:
    """Neighbours joined into at most `limit` spans of about equal length.

    Those that start in one cell of a grid are joined, and its cells double until few enough are used.
    So as a text grows, its cuts stay put until it has about doubled.
    """
    if len(spans) <= limit:
        return spans
    offsets = [start - spans[0][0] for start, _ in spans]
    shift = next(shift for shift in count() if len({offset >> shift for offset in offsets}) <= limit)
    cuts = [n for n, offset in enumerate(offsets) if not n or offset >> shift != offsets[n - 1] >> shift]
    return [(spans[a][0], spans[b - 1][1]) for a, b in pairwise([*cuts, len(spans)])]
