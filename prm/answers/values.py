"""What an answer can mean, besides a `Number`."""

from dataclasses import dataclass
from typing import Union

from prm.answers.numbers import Number, constant, mp

Meaning = Union[Number, "Text", "Clock", "Group", "Named", "Relation", "Region"]


@dataclass(frozen=True)
class Text:
    """Equal only to the same text: words, or digits in another base."""

    text: str


@dataclass(frozen=True)
class Clock:
    seconds: int  # after midnight
    certain: bool  # whether it is known to be before or after noon


@dataclass(frozen=True)
class Group:
    """`brackets` is a pair such as "[)", or one of: list, set, ratio, row, column, matrix."""

    brackets: str
    items: tuple[Meaning, ...]


@dataclass(frozen=True)
class Relation:
    """`difference sign 0`, where the sign is one of = != < <=."""

    sign: str
    difference: Number


@dataclass(frozen=True)
class Named:
    """x = 5, which may be an equation too."""

    name: str
    value: Meaning
    equation: Relation | None = None


@dataclass(frozen=True)
class Region:
    """A union of intervals, and the variable that lies in it, if one is named."""

    name: str | None
    intervals: tuple[Group, ...]


BELOW_ALL, ABOVE_ALL = constant(-mp.inf), constant(mp.inf)
REALS = Group("()", (BELOW_ALL, ABOVE_ALL))
EMPTY = Group("set", ())
