"""Reading a whole answer: lists, sets, intervals, equations, matrices, times, options and words."""

import re
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from prm.answers import numbers as n
from prm.answers.formulas import GREEK, FormulaReader, number
from prm.answers.numbers import Number, Unreadable, apply
from prm.answers.spelling import Token, tokens
from prm.answers.values import (
    ABOVE_ALL,
    BELOW_ALL,
    EMPTY,
    REALS,
    Clock,
    Group,
    Meaning,
    Named,
    Region,
    Relation,
    Text,
)

MOST_CHARACTERS = 1000

_NAME = re.compile(
    rf"(?:(?:m )?angle |Delta |triangle )?"
    rf"(?:[A-Za-z]|[A-Z]{{2,4}}|{GREEK.pattern}|[A-Za-z]{{4,}}(?: [a-z]{{2,}})*)"
    r"(?: _ (?:\{ [^{}]+ \}|\w+))?(?: ')*(?: \^ \{ - 1 \})?(?: \( [^()]+ \))?"
)
_OPTION = re.compile(
    r"(?:(?:[Oo]ption|[Cc]hoice|选项|选) )?"
    r"(?:[(\[] ([A-Ja-j]) [)\]]|([A-J])(?: [).:]|$| (?=\( .* \)$)))(?: |$)?(.*)"
)
_CLOCK = re.compile(
    r"(\d\d?)(?: : ([0-5]\d)(?: : ([0-5]\d))?)?(?: ([ap])(?: \. )?m| (o ' clock))?", re.IGNORECASE
)
_BASED = re.compile(
    r"(- )?(?:\( )?(\d[\dA-F. ]*|[A-F]+ \d[\dA-F ]*|[A-F]{2,})(?: \))?"
    r" _ (?:\{ )?(?:\( )?(\d+)(?: \))?(?: \})?"
)
_PHRASES: dict[str, Meaning] = {
    r"no (?:real )?(?:solutions?|roots?)|(?:the )?empty set|无解": EMPTY,
    r"all real(?:s| numbers)": REALS,
    r"dne|does not exist": Text("does not exist"),
}
_FLIPPED = {">": "<", ">=": "<="}
_LOCK = threading.Lock()  # mpmath raises its precision while it works


@dataclass(frozen=True)
class Answer:
    spelling: str  # without layout
    meanings: tuple[Meaning, ...] = ()  # none if it is not understood; two where "3 m" or "2,5" allows it
    option: str | None = None  # its letter, in a multiple choice

    @property
    def is_math(self) -> bool:
        words = all(isinstance(one, Text) and one.text[-1].isalpha() for one in self.meanings)
        return bool(self.option) or not words


@lru_cache(maxsize=4096)
def read(text: str) -> Answer:
    if len(text) > MOST_CHARACTERS:
        return Answer(text.strip())
    with _LOCK:
        found = tokens(text)
        spelling = _spelling(found)
        if (option := _OPTION.fullmatch(spelling)) and not _goes_on(option[3]):
            letter, rest = (option[1] or option[2]).upper(), found[len(found) - len(option[3].split()) :]
            return Answer(spelling, _meanings(rest or [Token(letter, "word")]), letter)
        return Answer(spelling, _meanings(found))


def _goes_on(rest: str) -> bool:
    """Whether what follows an option's letter is another option, or makes the letter a variable."""
    return bool(re.match(r"(?:[,/+*^=(]|or\b|and\b)(?! .* \)$)|.*\( [A-J] \)|.*\b(?:or|and) [A-J]\b", rest))


def _spelling(found: list[Token]) -> str:
    return " ".join(token.text for token in found)


def _meanings(found: list[Token]) -> tuple[Meaning, ...]:
    if whole := _fixed_form(found):
        return (whole,)
    if len(found) > 4 and ";" in _spelling(found):  # ]2;7] is the French (2,7]
        turned = (
            {"]": Token("(")}.get(found[0].text, found[0]),
            {"[": Token(")")}.get(found[-1].text, found[-1]),
        )
        found = [turned[0], *found[1:-1], turned[1]]
    variants = [(found, True), (found, False)]
    if comma := re.fullmatch(r"((?:- )?)(\d+) , (\d+)((?: [^\d,]+)?)", _spelling(found)):
        at = bool(comma[1])
        if not found[at + 2].spaced:
            decimal = [*found[:at], Token(f"{comma[2]}.{comma[3]}", "number"), *found[at + 3 :]]
            variants = [(decimal, True)] + ([] if comma[4] or comma[3][0] == "0" else variants)
    meanings = []
    for variant, units in variants:
        with suppress(ValueError, RecursionError):
            meanings.append(_restated(variant) or _AnswerReader(variant, units).whole())
    if not meanings and found and all(token.kind == "word" or token.text in ("-", "'") for token in found):
        return (Text(_spelling(found).casefold()),)
    return tuple(dict.fromkeys(meanings))


def _fixed_form(found: list[Token]) -> Meaning | None:
    spelling = _spelling(found)
    if (clock := _CLOCK.fullmatch(spelling)) and any(clock.groups()[1:]) and int(clock[1]) <= 24:
        hour = int(clock[1]) % 12 + 12 * (clock[4].lower() == "p") if clock[4] else int(clock[1])
        seconds = 3600 * hour + 60 * int(clock[2] or 0) + int(clock[3] or 0)
        return Clock(seconds, bool(clock[4]) or not 1 <= hour <= 12)
    if based := _BASED.fullmatch(spelling):
        digits = f"{based[1] or ''}{based[2]}".replace(" ", "")
        return (
            n.constant(int(digits)) if based[3] == "10" and digits.isdigit() else Text(f"{digits}_{based[3]}")
        )
    for phrase, meaning in _PHRASES.items():
        if re.fullmatch(phrase, spelling, re.IGNORECASE):
            return meaning
    # As products, "act" would equal "cat", and the order "ABC" would equal "CBA".
    if len(found) == 1 and found[0].kind == "word" and len(spelling) > 1 and spelling != "pi":
        if spelling.lower() == "no" or (
            len(spelling) > 2 and re.search("[eiouy]|^[^bc]*a", spelling.lower())
        ):
            return (
                None if set(spelling) <= set("abcdxyz") and spelling != "day" else Text(spelling.casefold())
            )
        return Text(spelling) if spelling[0].isupper() else None
    return None


def _restated(found: list[Token]) -> Meaning | None:
    """A number with a bracket after it that only says it again, or names its unit: 1/2 (or 0.5)."""
    start = next((at for at in range(len(found) - 1, 0, -1) if found[at].text == "("), 0)
    if start and found[start].spaced and found[-1].text == ")":
        aside = [token for token in found[start + 1 : -1] if token.text not in ("or", "approx", "=")]
        with suppress(Unreadable):
            if aside and aside[0].kind == "word" and len(aside[0].text) > 2:
                return _AnswerReader(
                    [*found[:start], aside[0]._replace(spaced=True), *aside[1:]], True
                ).whole()
            first, again = (number(_AnswerReader(part, True).whole()) for part in (found[:start], aside))
            if not first.names and (n.equal(first, again) or found[start + 1].text == "approx"):
                return first
    return None


class _AnswerReader(FormulaReader):
    def whole(self) -> Meaning:
        items, joins = self._items()
        if self.peek().kind != "end":
            raise Unreadable(f"it goes on with {self.peek().text}")
        regions = [item for item in items if isinstance(item, Region)]
        if len(regions) == len(items) > 1 and len({region.name for region in regions}) == 1:
            return _joined(regions, "or" in joins)
        if joins == {"or"} and all(
            isinstance(one, Number) and n.equal(one, number(items[0])) for one in items
        ):
            return items[0]  # 1/2 or 0.5
        return items[0] if len(items) == 1 else Group("list", tuple(items))

    def bracketed(self, opening: str) -> Meaning:
        if opening == "begin":
            return self._matrix()
        if opening == r"\{":
            return self._set()
        if opening not in ("(", "[", "{"):
            raise Unreadable(f"the sign {opening}")
        bars, self._bars, items = self._bars, 0, [self._relation()]
        while self.take(",", ";"):
            items.append(self._relation())
        self._bars, brackets = bars, opening + self.expect(*("}" if opening == "{" else ")]"))
        if len(items) == 1 and brackets in ("()", "[]", "{}"):
            return items[0]
        return Group("set" if brackets == "{}" else brackets, tuple(items))

    def _items(self) -> tuple[list[Meaning], set[str]]:
        """An item with a plus-or-minus is read once with each sign."""
        items, joins, outer = [], set[str](), (self.sign, self.saw_sign)
        while True:
            start, self.sign, self.saw_sign = self.at, 1, False
            items.append(self._relation())
            if self.saw_sign:
                self.at, self.sign = start, -1
                items.append(self._relation())
            if not (join := self.take(",", ";", "or", "and")):
                self.sign, self.saw_sign = outer
                return items, joins
            joins.add(self.take("or", "and") or join)

    def _set(self) -> Meaning:
        if self.take(r"\}"):
            return EMPTY
        ahead = _spelling(self.tokens[self.at : self.at + 8])
        if rule := re.match(r"[a-z] (?:in (?:mathbb \{ R \}|R) )?[|:]", ahead):
            self.at += len(rule[0].split())
            items, joins = self._items()
            self.expect(r"\}")
            return _joined(list(map(_region, items)), "or" in joins)
        items = self._items()[0]
        self.expect(r"\}")
        return Group("set", tuple(items))

    def _matrix(self) -> Group:
        self.expect("{")
        name, rows = self.expect("pmatrix", "bmatrix", "matrix", "array"), [list[Meaning]()]
        self.expect("}")
        if name == "array":
            self._subscript()
        while not self.take("end"):
            rows[-1].append(self.quantity())
            if not self.take("&") and self.take("\\\\"):
                rows.append([])
        if not (self._take_all("{", name, "}") and (rows := [row for row in rows if row])):
            raise Unreadable("an open matrix")
        if all(len(row) == 1 for row in rows):
            return Group("column", tuple(row[0] for row in rows))
        lines = tuple(Group("row", tuple(row)) for row in rows)
        return lines[0] if len(lines) == 1 else Group("matrix", lines)

    def _relation(self) -> Meaning:
        if name := self._name():
            return self._named(*name)
        self.take("approx")
        sides, signs = [self._side()], []
        while sign := self.take("=", "approx", "<", ">", "<=", ">=", "!="):
            sides.append(self._side())
            signs.append(sign)
        while signs and signs[-1] == "approx":  # only a rounding of what stands before it
            del sides[-1], signs[-1]
        if not signs:
            return sides[0]
        if set(signs) != {"="}:
            return _inequality(list(map(number, sides)), signs)
        first, last = sides[0], sides[-1]
        if isinstance(first, Group) and isinstance(last, Group) and len(first.items) == len(last.items):
            return Group("list", tuple(map(Named, map(_variable_name, first.items), last.items)))
        if not (number(first).names or number(last).names):
            return last  # the working, and then its result
        if len(sides) > 2:
            raise Unreadable("a chain of equations")
        return Relation("=", apply(n.subtract, number(first), number(last)))

    def _name(self) -> tuple[list[Token], str] | None:
        """What stands before `=`, if that only names the answer."""
        ahead = self.tokens[self.at : self.at + 14]
        size = next((at for at, token in enumerate(ahead) if token.text in ("=", "approx", "in")), 0)
        if not _NAME.fullmatch(_spelling(ahead[:size])) or ahead[0].text in n.FUNCTIONS:
            return None
        if ahead[size].kind == "word" and len(ahead[0].text) > 1:
            return None
        self.at += size + 1
        return ahead[:size], ahead[size].text

    def _named(self, name: list[Token], sign: str) -> Meaning:
        text, value = re.sub(r"[ {}]", "", _spelling(name)), self._relation()
        if sign == "in":
            return (
                Named(text, value)
                if isinstance(value, Group) and value.brackets == "set"
                else replace(_region(value), name=text)
            )
        if isinstance(value, Named | Relation):
            raise Unreadable("a chain of equations")
        with suppress(Unreadable):
            difference = apply(n.subtract, number(_AnswerReader(name, False).whole()), number(value))
            equation = Relation("=", difference)
            return equation if text in number(value).names else Named(text, value, equation)
        return Named(text, value)

    def _side(self) -> Meaning:
        parts = [self.quantity()]
        if self.peek().text in ("cup", "U"):
            while self.take("cup", "U"):
                parts.append(self.quantity())
            return _joined(list(map(_region, parts)), True)
        if parts[0] is REALS and self.take("setminus"):
            if not (isinstance(holes := self.quantity(), Group) and holes.brackets == "set"):
                raise Unreadable("a difference of sets")
            return _without(None, list(map(number, holes.items)))
        while self.take(":"):
            parts.append(self.quantity())
        if len(parts) == 1:
            return parts[0]
        shares = tuple(apply(n.divide, number(part), number(parts[-1])) for part in parts[:-1])
        return shares[0] if len(shares) == 1 else Group("ratio", shares)


def _variable_name(value: Meaning) -> str:
    names = number(value).names
    if len(names) != 1 or not n.equal(number(value), n.variable(min(names))):
        raise Unreadable("not a variable")
    return min(names)


def _inequality(sides: list[Number], signs: list[str]) -> Meaning:
    if set(signs) <= _FLIPPED.keys():
        sides, signs = sides[::-1], [_FLIPPED[sign] for sign in reversed(signs)]
    if signs != ["!="] and not set(signs) <= {"<", "<="}:
        raise Unreadable("mixed signs")
    with suppress(Unreadable):
        if len(sides) == 2 and not (sides[0].names and sides[1].names):
            if signs == ["!="]:
                return _without(_variable_name(sides[0]), sides[1:])
            upper = bool(sides[0].names)
            _variable_name(sides[not upper])
            sides, signs = (
                ([BELOW_ALL, *sides], ["<", *signs]) if upper else ([*sides, ABOVE_ALL], [*signs, "<"])
            )
        if len(sides) == 3:
            brackets = "(["[signs[0] == "<="] + ")]"[signs[1] == "<="]
            return Region(_variable_name(sides[1]), (Group(brackets, (sides[0], sides[2])),))
    parts = [
        Relation(sign, apply(n.subtract, a, b)) for sign, (a, b) in zip(signs, pairwise(sides), strict=True)
    ]
    if not all(part.difference.names for part in parts):
        raise Unreadable("a statement about numbers")
    return parts[0] if len(parts) == 1 else Group("list", tuple(parts))


def _region(value: Meaning) -> Region:
    if isinstance(value, Region):
        return value
    if isinstance(value, Group) and value.brackets == "set":
        return Region(None, tuple(Group("[]", (item, item)) for item in value.items))
    if isinstance(value, Group) and len(value.brackets) == len(value.items) == 2:
        return Region(None, (value,))
    raise Unreadable("not an interval")


def _without(name: str | None, holes: list[Number]) -> Region:
    ends = [BELOW_ALL, *sorted(holes, key=_place), ABOVE_ALL]
    return Region(name, tuple(Group("()", pair) for pair in pairwise(ends)))


def _joined(regions: list[Region], either: bool) -> Region:
    """`x > 1, x < 3` is one interval, and `x < 1, x > 3` is two."""
    intervals = tuple(one for region in regions for one in region.intervals)
    if len(regions) > 1 and not either:
        if all(len(region.intervals) == 2 for region in regions):
            return _without(regions[0].name, [number(region.intervals[0].items[1]) for region in regions])
        right, left = (
            max(intervals, key=lambda i: _place(i.items[0])),
            min(intervals, key=lambda i: _place(i.items[1])),
        )
        if _place(right.items[0]) < _place(left.items[1]) and len(intervals) == 2:
            intervals = (Group(right.brackets[0] + left.brackets[1], (right.items[0], left.items[1])),)
    return Region(regions[0].name, intervals)


def _place(value: Meaning) -> n.Value:
    return n.inexact(number(value).value).real
