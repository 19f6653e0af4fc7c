"""When two answers are the same. Grading and every kind of vote use this one rule."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from prm.answers import numbers as n
from prm.answers.numbers import Number, Unreadable
from prm.answers.reading import Answer, read
from prm.answers.units import DEGREE, PERCENT
from prm.answers.values import Clock, Group, Meaning, Named, Region, Relation, Text

# Of answers that agree to four digits, a vote compares each with at most so many.
_MOST_RIVALS = 64


def same_answer(first: str, second: str) -> bool | None:
    """None if one is not understood, or if only the question could tell."""
    return _same_answer(read(first), read(second))


def spelled_alike(answers: Sequence[str | None]) -> list[str | None]:
    """Each answer in the spelling of the first that equals it.

    One that equals several which differ, as 5 does 5 cm and 5 km, stays by itself.
    """
    known = {text: read(text) for text in dict.fromkeys(answers) if text}
    leaders: dict[str, str] = {}
    index: dict[object, list[str]] = defaultdict(list)
    for text in sorted(
        known, key=lambda text: not any(getattr(one, "unit", None) for one in known[text].meanings)
    ):
        equal = [other for other in _rivals(known[text], index) if _same_answer(known[text], known[other])]
        leaders[text] = equal[0] if len(equal) == 1 else text
        if len(equal) != 1:
            for key in {key for parts in _keys(known[text]) for part in parts for key in part}:
                index[key].append(text)
    firsts: dict[str, str] = {}
    return [firsts.setdefault(leaders[text], text) if text else None for text in answers]


def _same_answer(a: Answer, b: Answer) -> bool | None:
    if a.spelling == b.spelling and a.meanings == b.meanings:
        return bool(a.spelling) or None
    if a.option and b.option:
        return a.option == b.option
    return _any(_same(x, y) for x in a.meanings for y in b.meanings) if a.meanings and b.meanings else None


def _same(a: Meaning, b: Meaning) -> bool | None:
    if isinstance(a, Number) and isinstance(b, Number):
        return _same_number(a, b)
    if isinstance(a, Named) and isinstance(b, Named):
        names = sorted([a.name, b.name], key=len)
        if a.name == b.name or (names[0] == "y" and names[1].endswith("(x)")):
            return _same(a.value, b.value)
        return bool(a.equation and b.equation and _same(a.equation, b.equation))
    if isinstance(a, Relation) and isinstance(b, Relation):
        return a.sign == b.sign and _proportional(a.difference, b.difference, either_sign="<" not in a.sign)
    if isinstance(a, Group) and isinstance(b, Group):
        return _same_group(a, b)
    if isinstance(a, Region) and isinstance(b, Region):
        return (a.name == b.name or not (a.name and b.name)) and _matched(a.intervals, b.intervals)
    if isinstance(a, Clock) and isinstance(b, Clock):
        if a.certain != b.certain and (a.seconds - b.seconds) % (12 * 3600) == 0:
            return None
        return a.seconds == b.seconds
    if isinstance(a, Text) and isinstance(b, Text):
        return a == b or (None if " " in a.text + b.text else False)
    return _any([_unlike(a, b), _unlike(b, a)])


def _unlike(a: Meaning, b: Meaning) -> bool | None:
    if isinstance(a, Named):
        if isinstance(b, Relation):  # 2x = 10 is not yet solved
            return bool(a.equation and len(b.difference.names) > 1 and _same(a.equation, b))
        return _same(a.value, b)
    if isinstance(a, Region) and isinstance(b, Group):
        return _matched(a.intervals, b.items if b.brackets == "list" else [b])
    if isinstance(a, Group) and a.brackets == "set" and len(a.items) == 1 and isinstance(b, Number):
        return _same(a.items[0], b)
    return None if isinstance(a, Text | Clock) else False


def _same_number(a: Number, b: Number) -> bool | None:
    if a.unit and b.unit and a.unit != b.unit:
        return a.unit.kind == b.unit.kind and n.equal(_in_base(a), _in_base(b))
    marked, bare = (a, b) if a.unit else (b, a)
    if marked.unit == PERCENT and not bare.unit and not bare.names:
        # A bare number under 1 is a share, and one over 1 counts percent. 1 itself could be either.
        size, readings = abs(bare.value), (n.equal(_in_base(marked), bare), n.equal(marked, bare))
        return True if size != 1 and readings[int(size > 1)] else None if any(readings) else False
    if marked.unit == DEGREE and not bare.unit and n.equal(_in_base(marked), bare):
        return True
    return n.equal(a, b)


def _in_base(number: Number) -> Number:
    assert number.unit
    size = n.CONSTANTS["pi"] / 180 if number.unit == DEGREE else number.unit.size
    scaled = n.apply(n.multiply, replace(number, unit=None), n.constant(size))
    return replace(scaled, slack=number.slack * number.unit.size)


def _proportional(a: Number, b: Number, either_sign: bool) -> bool:
    with suppress(Unreadable):
        ratio = n.apply(n.divide, a, b)
        factor = n.inexact(ratio.value)
        return bool(factor and n.equal(ratio, n.constant(factor)) and (either_sign or factor.real > 0))
    return False


def _same_group(a: Group, b: Group) -> bool | None:
    kinds = {a.brackets, b.brackets}
    if len(a.items) != len(b.items):
        return False
    variables = [
        {item.name.partition("_")[0] for item in one.items if isinstance(item, Named)} for one in (a, b)
    ]
    # Of x = 1, y = 2, only the order tells a bare list's items apart.
    ordered = (max(map(len, variables)) > 1 and not all(variables)) or Text("...") in a.items
    if kinds <= {"list", "set"} and not ordered:
        return _matched(a.items, b.items)
    vectors = kinds & {"()", "[]"} and kinds & {"row", "column", "matrix"}
    points = kinds == {"list", "()"} or (kinds <= {"list", "()", "[]"} and len(a.items) > 2)
    if len(kinds) > 1 and not (vectors or points):
        return False
    in_order = [
        _by_name(one.items) if len(names) > 1 else one.items
        for one, names in zip((a, b), variables, strict=True)
    ]
    verdicts = list(map(_same, *in_order))
    return False if False in verdicts else None if None in verdicts else True


def _by_name(items: Sequence[Meaning]) -> list[Meaning]:
    return sorted(items, key=lambda item: item.name if isinstance(item, Named) else "")


def _matched(first: Sequence[Meaning], second: Sequence[Meaning]) -> bool:
    """In any order, but each as often."""
    left = list(second)
    for item in first:
        if (place := next((place for place, other in enumerate(left) if _same(item, other)), None)) is None:
            return False
        del left[place]
    return not left


def _any(verdicts: Iterable[bool | None]) -> bool | None:
    found = list(verdicts)
    return True if True in found else None if None in found else False


def _rivals(answer: Answer, index: dict[object, list[str]]) -> list[str]:
    """Equal answers share a key in every part, so the part with the fewest sharers is enough to look at."""
    found: dict[str, None] = {}
    for parts in _keys(answer):
        rarest = min(parts, key=lambda part: sum(len(index.get(key, ())) for key in part))
        found |= dict.fromkeys(text for key in rarest for text in index.get(key, [])[:_MOST_RIVALS])
    return list(found)


def _keys(answer: Answer) -> Iterator[list[list[object]]]:
    """For each way in which it could equal another answer, the keys of each of its parts."""
    yield [[answer.option or answer.spelling]]
    for meaning in answer.meanings:
        yield list(_parts(meaning)) or [["nothing"]]


def _parts(meaning: Meaning) -> Iterator[list[object]]:
    if isinstance(meaning, Number):
        yield [*_sizes(meaning.value), *(_sizes(_in_base(meaning).value) if meaning.unit else ())]
    elif isinstance(meaning, Relation):  # whatever it is multiplied by
        first, second = meaning.difference.values[:2] if meaning.difference.names else (0, 0)
        yield _sizes(n.divide(first, second) if first and second else 0)
    elif isinstance(meaning, Named):
        equation = next(_parts(meaning.equation)) if meaning.equation else []
        yield from (part + equation for part in _parts(meaning.value))
    elif isinstance(meaning, Group | Region):
        for item in meaning.items if isinstance(meaning, Group) else meaning.intervals:
            yield from _parts(item)
    else:
        yield [meaning]


def _sizes(value: n.Value) -> list[object]:
    """Two neighbouring bins, so that a rounded value shares one with the exact."""
    size = abs(n.inexact(value))
    if not size or n.mp.isinf(size):
        return [str(size)]
    place = math.floor(float(n.mp.log(size)) * 10**4)
    return [place, place + 1]
