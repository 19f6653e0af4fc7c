"""Arithmetic for comparing answers. A formula is known by its values at fixed points.

Constants stay exact fractions while they can. Every operation is bounded, so no answer needs a time limit.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import mpmath

from prm.answers.units import Unit

mp = mpmath.MPContext()
mp.dps = 100
_NOISE, _ABSORBED = mp.mpf("1e-85"), mp.mpf("1e-70")
_MOST_BITS, _LARGEST_FACTORIAL = 25_000, 2400
# Where a variable is tried. At the last few points it takes either sign.
_RANGES = [(0.1, 1), (0.1, 1), (1, 3), (1, 3), (3, 9), (3, 9), (9, 30), (9, 30), *[(0.2, 4)] * 4]
_POSITIVE_POINTS = 8

Value = Any  # a Fraction or one of mpmath's numbers; None where a formula is undefined


class Unreadable(ValueError):
    """Some part of an answer is not understood."""


@dataclass(frozen=True)
class Number:
    values: tuple[Value, ...]  # one, or one for each point
    names: frozenset[str] = frozenset()  # of its variables
    slack: Fraction = Fraction(0)  # how far a long decimal may be from what it stands for
    unit: Unit | None = None
    absolute: bool = False  # it takes an absolute value, so it is meant for negative variables too

    @property
    def value(self) -> Value:
        return next(value for value in self.values if value is not None)


def constant(value: Value) -> Number:
    return Number((Fraction(value) if isinstance(value, int) else value,))


def decimal(digits: str) -> Number:
    """With six digits and four places it may be rounded: 0.333333 is a third, and 0.33 is not."""
    value, places = Fraction(digits), len(digits.partition(".")[2])
    if places < 4 or value * 10**places < 10**5 or value.denominator == 1:
        return Number((value,))
    calculator = value / 10**14 if value * 10**places >= 10**15 else 0
    return Number((value,), slack=max(Fraction(1, 2 * 10**places), Fraction(calculator)))


def variable(name: str) -> Number:
    rng = random.Random(name)
    signs = [1] * _POSITIVE_POINTS + [-1, *rng.sample([-1, 1, rng.choice([-1, 1])], 3)]
    values = (mp.mpf(sign * rng.uniform(*span)) for sign, span in zip(signs, _RANGES, strict=True))
    return Number(tuple(values), frozenset([name]))


def apply(function: Callable[..., Value], *numbers: Number) -> Number:
    names = frozenset().union(*(number.names for number in numbers))
    if any(number.unit for number in numbers):
        raise Unreadable("arithmetic on a unit")
    values = []
    for point in range(len(_RANGES) if names else 1):
        given = [number.values[point % len(number.values)] for number in numbers]
        try:
            value = None if any(one is None for one in given) else _settled(function(*given))
        except (ArithmeticError, ValueError, TypeError):
            value = None
        # Rules such as sqrt(xy) = sqrt(x) sqrt(y) are meant where every part is real.
        left_the_reals = point >= _POSITIVE_POINTS and _is_complex(value) and not any(map(_is_complex, given))
        values.append(None if left_the_reals else value)
    if all(value is None for value in values):
        raise Unreadable("undefined, or too large")
    return Number(tuple(values), names, absolute=function is abs or any(n.absolute for n in numbers))


def close(a: Value, b: Value, slack: Fraction = Fraction(0)) -> bool:
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return abs(a - b) <= slack
    a, b = inexact(a), inexact(b)
    if mp.isinf(a) or mp.isinf(b):
        return bool(a == b)
    return bool(abs(a - b) <= max(abs(a) * _NOISE, inexact(slack)))


def equal(a: Number, b: Number) -> bool:
    if not (a.names or b.names):
        return close(a.value, b.value, max(a.slack, b.slack))
    pairs = [(a.values[n % len(a.values)], b.values[n % len(b.values)]) for n in range(len(_RANGES))]
    both = [(x, y) for x, y in pairs if x is not None and y is not None]
    one_sided = any((x is None) != (y is None) for x, y in pairs)
    return (
        len(both) > 2 and all(close(*pair) for pair in both) and not (one_sided and a.absolute != b.absolute)
    )


def inexact(value: Value) -> Value:
    return mp.mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else value


def add(a: Value, b: Value) -> Value:
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return a + b
    a, b = inexact(a), inexact(b)
    small, large = sorted((abs(a), abs(b)))
    if 0 < small < large * _ABSORBED:
        raise OverflowError("the smaller term would not show")
    return Fraction(0) if abs(a + b) < large * _NOISE else a + b


def multiply(a: Value, b: Value) -> Value:
    return a * b if isinstance(a, Fraction) and isinstance(b, Fraction) else inexact(a) * inexact(b)


def subtract(a: Value, b: Value) -> Value:
    return add(a, -b)


def divide(a: Value, b: Value) -> Value:
    return multiply(a, 1 / b)


def power(base: Value, exponent: Value) -> Value:
    whole = isinstance(exponent, Fraction) and isinstance(base, Fraction) and exponent.denominator == 1
    if whole and abs(exponent) * (_bits(base) - 1) <= _MOST_BITS and abs(exponent) < 10**9:
        return base**exponent.numerator
    if abs(inexact(exponent)) > 10**9 or (base and abs(mp.mag(inexact(base))) > 10**9):
        raise OverflowError
    if isinstance(exponent, Fraction) and exponent.denominator % 2 and not _is_complex(base) and base < 0:
        return (-1) ** (exponent.numerator % 2) * mp.power(inexact(-base), inexact(exponent))  # the real root
    return mp.power(inexact(base), inexact(exponent))


def factorial(value: Value) -> Value:
    if isinstance(value, Fraction) and value.denominator == 1 and value <= _LARGEST_FACTORIAL:
        return Fraction(math.factorial(value.numerator))
    if _is_complex(value) or abs(value) > 10**6:
        raise OverflowError
    return mp.factorial(inexact(value))


def binomial(n: Value, k: Value) -> Value:
    return divide(factorial(n), multiply(factorial(k), factorial(subtract(n, k))))


def unknown_function(name: str) -> Callable[..., Value]:
    """Stands for any f: it has none of the symmetries that a product would have."""
    shift = variable(name).value
    return lambda *given: sum(mp.atan(inexact(one) + shift * place) for place, one in enumerate(given, 1))


def _smooth(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def call(value: Value) -> Value:
        if abs(value := inexact(value)) > 10**6:
            raise OverflowError
        if abs(result := function(value)) > 1 / _NOISE:
            raise OverflowError  # a pole
        return Fraction(0) if abs(result) < abs(value) * _NOISE else result

    return call


def _floor(value: Value) -> Value:
    if isinstance(value, Fraction):
        return Fraction(math.floor(value))
    if abs(value) > 10**50:
        raise OverflowError
    return Fraction(int(mp.nint(value) if close(value, mp.nint(value)) else mp.floor(value)))


_TRIGONOMETRIC = ["sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh", "coth"]
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _smooth(getattr(mp, name)) for name in _TRIGONOMETRIC},
    **{f"arc{name}": _smooth(getattr(mp, f"a{name}")) for name in _TRIGONOMETRIC},
    "exp": lambda value: power(+mp.e, value),
    "ln": lambda value: mp.ln(inexact(value)) if value else None,
    "log": lambda value: mp.log10(inexact(value)) if value else None,
    "sqrt": lambda value: power(value, Fraction(1, 2)),
    "cbrt": lambda value: power(value, Fraction(1, 3)),
    "abs": abs,
    "floor": _floor,
    "ceil": lambda value: -_floor(-value),
    "factorial": factorial,
    "max": lambda *given: max(given, key=inexact),
    "min": lambda *given: min(given, key=inexact),
}
CONSTANTS = {"pi": +mp.pi, "e": +mp.e, "i": mp.mpc(0, 1), "infty": mp.inf}


def _settled(value: Value) -> Value:
    if isinstance(value, Fraction):
        return value if _bits(value) <= _MOST_BITS else inexact(value)
    if value is None or mp.isnan(value):
        return None
    return value.real if _is_complex(value) and abs(value.imag) <= abs(value.real) * _NOISE else value


def _is_complex(value: Value) -> bool:
    return isinstance(value, mp.mpc)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
