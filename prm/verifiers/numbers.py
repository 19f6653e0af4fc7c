"""Numbers as people write them, read exactly."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_PARTS = "half third fourth fifth sixth seventh eighth ninth tenth"
_VALUES = {word: n for n, word in enumerate(_SMALL.split())} | {
    word: 10 * n for n, word in enumerate(_TENS.split(), 2)
}
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_DENOMINATORS = {word: n for n, word in enumerate(_PARTS.split(), 2)}
_DENOMINATORS |= {"quarter": 4, "hundredth": 100, "thousandth": 1000}
_LETTER_SCALES = {"k": "thousand", "m": "million", "b": "billion"}
_UNITS = {
    "mm": "millimeter", "cm": "centimeter", "m": "meter", "km": "kilometer", "in": "inch", "inche": "inch",
    "ft": "foot", "feet": "foot", "yd": "yard", "mi": "mile", "mg": "milligram", "g": "gram",
    "kg": "kilogram", "oz": "ounce", "lb": "pound", "ml": "milliliter", "l": "liter", "s": "second",
    "min": "minute", "h": "hour", "hr": "hour", "day": "day", "week": "week", "year": "year", "mph": "mile",
    "sec": "second", "usd": "dollar", "cent": "cent", "am": "am", "pm": "pm",
}  # fmt: skip
_NOT_UNITS = re.compile(
    r"\b(?:and|or|not|plus|minus|times|over|pi|sqrt|squared|cubed|factorial|root|sin|cos|tan|log|exp|abc|xyz)\b"
)

_COUNT, _SCALE = "|".join(sorted(_VALUES, key=len, reverse=True)), "|".join(_SCALES)
_IN_WORDS = re.compile(
    rf"\b(?:a (?=(?:{_SCALE})\b)|(?:{_COUNT})\b)"
    rf"(?:(?:[ -]|(?<=[dn]),? and |, |(?<= ))(?:{_COUNT}|{_SCALE})\b)*",
    re.I | re.A,
)
_DECIMAL = r"(?:\d+(?:\.\d+)?|\.\d+)"
NUMBER = re.compile(
    rf"(?:(?<![\w)])-)?(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)(?:\.\d+)?|{_DECIMAL})(?:(?: \d+)?/\d+|[eE][-+]?\d+\b)?"
    rf"(?:%| (?:{_SCALE})\b)?"
)
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<whole>\d+)(?: and | |(?=\\frac)))??"
    rf"(?:(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?|\\frac\{{(?P<over>\d+)\}}\{{(?P<under>\d+)\}})"
    rf"(?:(?:[eE]| ?(?:\\times|\\cdot|\*|x) ?10\^\{{?)(?P<power>[-+]?\d{{1,3}})\}}?)?"
    rf"(?: ?(?P<scale>{_SCALE})\b)?(?P<unit> ?%|(?: ?[A-Za-z][A-Za-z ./]*(?:\^\{{?[23]\}}?)?)?)"
)
_SIGNS = {
    "\u2212": "-", "\u2013": "-", "\u2044": "/", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u00f7": "/",
    "π": r"\pi ", "∞": r"\infty ", "°": r"^\circ ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ",
    "\u222a": r"\cup ",
}  # fmt: skip


class Quantity(NamedTuple):
    value: Fraction
    unit: str  # "%", the name of a measure that we know, or ""
    places: int | None  # after the point, if it is written as a decimal


def respell(text: str, words: bool = True) -> str:
    """Unicode's signs, digit groups and numbers in words, as the parsers know them."""
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    text = re.sub(r"√(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+|\w))", r"\\sqrt{\1\2\3}", text)
    text = re.sub(r"(?<=\d)(?:\\,|\{,\}|,\\!\s?|\\ |[ '_])(?=\d{3}(?![\d/]))", "", text)
    text = re.sub(rf"(?ai)(?<=\d )({_SCALE})s?\b", lambda found: found[1].lower(), text)
    text = re.sub(
        rf"([$€£]{_DECIMAL})([kKMB])\b", lambda found: f"{found[1]} {_LETTER_SCALES[found[2].lower()]}", text
    )
    if words:
        text = re.sub(rf"(?ai)\bhalf a (?={_SCALE})", "0.5 ", text)
        text = re.sub(r"(?ai)(?<= and )a half\b|^half$", "1/2", text)
        text = _IN_WORDS.sub(_from_words, text)
        text = re.sub(r"(?ai)\b(?:negative|^minus) (?=\d)", "-", text)
        text = re.sub(r"(?<=\d) point ((?:\d )*\d+)", lambda found: "." + found[1].replace(" ", ""), text)
        parts = rf"(?ai)\b(\d+|an?)[ -]({'|'.join(_DENOMINATORS)})s?\b(?=$|\.| of\b)"
        text = re.sub(parts, _from_parts, text)
    return re.sub(r"(?ai) ?(?:\\%|per ?cent\b)", "%", text)


def quantity(text: str) -> Quantity | None:
    """The value of a lone number, with or without a currency sign or a unit."""
    if len(text) > 200:
        return None
    text = re.sub(r"\\(?:text\w*|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1", respell(text))
    text = re.sub(r"\\?[$€£¥]|\\[()]|\^\{?\\circ ?\}?(?: *[CF]\b)?|\*\*|\\!", "", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}", text)
    text = " ".join(respell(re.sub(r"\\[,; ]|~", " ", text)).split()).removesuffix(".")
    text = re.sub(r"^[-+]?[1-9]\d{0,2}(?:,\d{3})+(?![\d,])", lambda found: found[0].replace(",", ""), text)
    found = _QUANTITY.fullmatch(text)
    if not found or (unit := _unit(found["unit"])) is None:
        return None
    top, bottom = found["top"] or found["over"], found["bottom"] or found["under"]
    if (found["whole"] and not bottom) or (bottom and not Fraction(bottom)):
        return None
    value = int(found["whole"] or 0) + Fraction(top) / Fraction(bottom or 1)
    value *= Fraction(10) ** int(found["power"] or 0) * _SCALES.get(found["scale"], 1)
    is_decimal = "." in top and not (bottom or found["power"] or found["scale"])
    places = len(top.partition(".")[2]) if is_decimal else None
    return Quantity(-value if found["sign"] == "-" else value, unit, places)


def same_quantity(a: Quantity, b: Quantity) -> bool | None:
    """None if their units differ, so that it would take a conversion to tell."""
    if a.unit and b.unit and a.unit != b.unit:
        return False if a.value == b.value else None
    if (a.unit == "%") != (b.unit == "%"):
        percent, other = (a, b) if a.unit == "%" else (b, a)
        if percent.value / 100 == other.value:
            return True
    return a.value == b.value or rounds(a, b.value) or rounds(b, a.value)


def rounds(decimal: Quantity, value: Fraction) -> bool:
    """Whether a long decimal is `value` written out: 0.333333 is a third, and 0.33 is not."""
    if decimal.places is None or decimal.places < 4 or abs(decimal.value) * 10**decimal.places < 10**5:
        return False
    error = abs(decimal.value - value)
    from_a_calculator = abs(decimal.value) * 10**decimal.places >= 10**15 and error * 10**14 < abs(value)
    return from_a_calculator or 2 * error * 10**decimal.places <= 1


def _unit(text: str) -> str | None:
    """None if the text after a number is algebra, and so part of the answer."""
    if text.strip() in ("", "%"):
        return text.strip()
    plain = text.strip().lower().replace(".", "").replace("tre", "ter")
    first = re.split(r"[ /^]", re.sub(r"^(?:square|sq|cubic) |^in (?=total|all)", "", plain))[0]
    name = first if first in _UNITS else first.removesuffix("s")
    known = _UNITS.get(name) or (name if name in _UNITS.values() else "")
    is_word = text.startswith(" ") and (known or len(first) > 2)
    return known if (is_word or (known and len(first) > 1)) and not _NOT_UNITS.search(text.lower()) else None


def _from_words(found: re.Match[str]) -> str:
    total = group = 0
    previous = ""
    for word in re.findall(rf"\b(?:{_COUNT}|{_SCALE})\b", found[0].lower()):
        if word in _VALUES:
            if previous in _VALUES and not (_VALUES[previous] >= 20 and _VALUES[word] < 10):
                return re.sub(rf"(?ai)\b(?:{_COUNT})\b", lambda one: str(_VALUES[one[0].lower()]), found[0])
            group += _VALUES[word]
        elif _SCALES[word] <= 100:
            group = (group or 1) * _SCALES[word]
        else:
            total, group = total + (group or 1) * _SCALES[word], 0
        previous = word
    return str(total + group)


def _from_parts(found: re.Match[str]) -> str:
    return f"{found[1] if found[1].isdigit() else 1}/{_DENOMINATORS[found[2].lower()]}"
