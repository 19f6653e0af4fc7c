"""What may follow a number: a unit of measure, or the name of the things counted."""

import math
import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from prm.answers.spelling import is_quantity_word


class Unit(NamedTuple):
    kind: tuple[tuple[str, int], ...]  # base units and their powers
    size: Fraction  # in those


PERCENT = Unit((("%", 1),), Fraction(1, 100))
DEGREE = Unit((("rad", 1),), Fraction(math.pi) / 180)

# A base unit, a size in it, and the unit's symbols and names. Those that start with * take SI prefixes.
_TABLE = """
m 1 *m *meter *metre 米 メートル | m 1/100 厘米 | m 1/1000 毫米 | m 1000 千米 公里
m 254/10000 in inch inches | m 3048/10000 ft foot feet | m 9144/10000 yd yard | m 1609344/1000 mi mile
g 1 *g *gram 克 | g 1000 千克 公斤 | g 1000000 tonne 吨 | lb 1 lb lbs pound | lb 1/16 oz ounce
ton 1 ton | L 1 *L *l *liter *litre 升 | L 1/1000 毫升 | gal 1 gal gallon
s 1 *s *second sec secs 秒 | s 60 min mins minute 分钟 | s 3600 h hr hrs hour 小时 時間
s 86400 day 天 | s 604800 week 周 | year 1 yr year 年 岁 | year 1/12 month 个月
$ 1 $ USD dollar 美元 | $ 1/100 cent ¢ | € 1 € EUR euro | £ 1 £ GBP | ¥ 1 ¥ yen yuan 元 円
₹ 1 ₹ rupee | rad 1 rad radian | N 1 *N *newton | J 1 *J *joule | W 1 *W *watt | Wh 1 *Wh
V 1 *V *volt | A 1 *A *amp *ampere | Hz 1 *Hz *hertz | Pa 1 *Pa *pascal | Omega 1 *Omega *ohm
mol 1 *mol *mole | K 1 K kelvin | C 1 *C *coulomb | F 1 *F *farad | T 1 *T *tesla | H 1 *H | M 1 *M
eV 1 *eV | cal 1 *cal *calorie | atm 1 atm | bar 1 bar | dB 1 dB | ppm 1 ppm | rpm 1 rpm | byte 1 *byte
byte 1000 kB KB | byte 1000000 MB | byte 1000000000 GB | ha 1 hectare | acre 1 acre | °C 1 °C celsius
°F 1 °F fahrenheit | unit 1 unit
"""
_PREFIXES = {
    "p": ("pico", -12), "n": ("nano", -9), "mu": ("micro", -6), "m": ("milli", -3), "c": ("centi", -2),
    "d": ("deci", -1), "k": ("kilo", 3), "M": ("mega", 6), "G": ("giga", 9),
}  # fmt: skip
_SHORT = {
    "mph": "mi / h",
    "kph": "km / h",
    "kmph": "km / h",
    "平方": "square ",
    "立方": "cubic ",
    "每": " / ",
}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
# Without a space before them, other symbols are algebra: 2mg, 4t.
GLUED = {
    "mm",
    "cm",
    "km",
    "kg",
    "ml",
    "mL",
    "ft",
    "lb",
    "lbs",
    "oz",
    "min",
    "hr",
    "hrs",
    "mph",
    "Hz",
    "kN",
    "kW",
}
_IRREGULAR = {"people", "children", "men", "women", "fish", "sheep", "deer", "teeth", "mice", "geese", "dice"}
_COUNTERS = re.compile("[个個人本只张張件条條次辆棵名种種台支朵块页枚つ개명]")


def _table() -> dict[str, Unit]:
    units = {"%": PERCENT, "percent": PERCENT} | dict.fromkeys(["°", "deg", "degree", "度"], DEGREE)
    prefixed = {}
    for row in re.split(r"[|\n]", _TABLE.strip()):
        base, size, *names = row.split()
        for name in names:
            unit = units[name.lstrip("*")] = Unit(((base, 1),), Fraction(size))
            for symbol, (word, exponent) in _PREFIXES.items() if name[0] == "*" else ():
                is_word = (name[1:].islower() and len(name) > 4) or name in ("*ohm", "*amp")
                scaled = unit._replace(size=unit.size * Fraction(10) ** exponent)
                prefixed[(word if is_word else symbol) + name[1:]] = scaled
    return prefixed | units


_UNITS = _table()


def read_unit(words: list[str], plural: bool) -> Unit | None:
    """None unless all of it is a unit. `plural` says that a counted thing's name must be in the plural."""
    text = " ".join(words)
    for short, long in _SHORT.items():
        text = text.replace(short, long)
    text = re.sub(r"(?:°|degrees?) (C|F)(?:elsius|ahrenheit)?\b", r"°\1", re.sub(r"\bmu (?=\w)", "mu", text))
    text = re.sub(
        r"\^ (?:\{ )?(- )?(\d)(?: \})?", lambda power: f"^{'-' if power[1] else ''}{power[2]}", text
    )
    return _measure([word for word in text.split() if word not in ("*", ".")]) or _counted(words, plural)


def _measure(words: list[str]) -> Unit | None:
    parts: list[tuple[Unit, int]] = []
    sign, ahead = 1, 1
    for word in words:
        if word in ("/", "per") and (parts or word == "/"):
            sign = -1
        elif word in _POWERS:
            ahead = _POWERS[word]
        elif parts and (power := re.fullmatch(r"\^(-?\d)|(squared)|cubed", word)):
            parts[-1] = parts[-1][0], parts[-1][1] * int(power[1] or (2 if power[2] else 3))
        elif unit := _named(word):
            parts, ahead = [*parts, (unit, sign * ahead)], 1
        elif not (word in "()" and sign < 0):
            return None
    if not parts or ahead > 1 or words[0] == "/" or words[-1] in ("/", "per"):
        return None
    powers = Counter[str]()
    for unit, exponent in parts:
        powers[unit.kind[0][0]] += exponent
    if any(abs(exponent) > 9 for _, exponent in parts):
        return None
    size = math.prod((unit.size**exponent for unit, exponent in parts), start=Fraction(1))
    return Unit(tuple(sorted(powers.items())), size)


def _named(word: str) -> Unit | None:
    name = word.lower() if len(word) > 3 and word != "Omega" and not word.startswith("mu") else word
    return (
        _UNITS.get(word)
        or _UNITS.get(name)
        or (_UNITS.get(name.removesuffix("s")) if len(name) > 3 else None)
    )


def _counted(words: list[str], plural: bool) -> Unit | None:
    """Such as "red apples". A word that could change the number, such as "halves", is no name of a thing."""
    if (
        len(words) == 1
        and _COUNTERS.match(words[0])
        and len(words[0]) <= 4
        and not set(words[0]) & set("半多余来")
    ):
        return Unit((("thing", 1),), Fraction(1))
    if not 0 < len(words) <= 3 or any(
        is_quantity_word(w) or not re.fullmatch(r"[a-z]{3,}", w) for w in words
    ):
        return None
    noun = words[-1]
    looks_plural = noun in _IRREGULAR or re.fullmatch(r"\w*[aeiouy]\w*(?<![sui])s", noun)
    if not (looks_plural or (not plural and len(noun) > 3 and re.search("[aeiou]", noun))):
        return None
    return _named(noun) or Unit(((noun.removesuffix("s"), 1),), Fraction(1))


def is_measure(text: str) -> bool:
    """Whether it begins with a unit of measure that is no common word."""
    word = re.split(r"[/^²³]", text)[0]
    return word not in ("in", "second", "min", "bar", "am", "as") and _named(word) is not None
