"""Playing the Game of 24 by exhaustive search, to write a warm start's worked examples."""

import random
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

TARGET = 24
# Examples keep to whole numbers up to 13 * 13, so that each number can be one token.
LARGEST = 169
# Where no move wins, the arithmetic stays small, since there is less of it to learn.
MODEST = 48

Numbers = tuple[int, ...]  # in rising order


class Move(NamedTuple):
    larger: int
    sign: str
    smaller: int
    result: int
    left: Numbers

    def __str__(self) -> str:
        working = f"{self.larger} {self.sign} {self.smaller} = {self.result}"
        return f"{working} (left: {' '.join(map(str, self.left))})" if len(self.left) > 1 else working


@cache
def moves(numbers: Numbers) -> list[Move]:
    found = []
    for i, j in combinations(range(len(numbers)), 2):
        b, a, rest = numbers[i], numbers[j], numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :]
        results = {"+": a + b, "-": a - b, "*": a * b} | ({"/": a // b} if b and a % b == 0 else {})
        found += [
            Move(a, sign, b, c, tuple(sorted((*rest, c)))) for sign, c in results.items() if c <= LARGEST
        ]
    return list(dict.fromkeys(found))


@cache
def winning_moves(numbers: Numbers) -> list[Move]:
    return [move for move in moves(numbers) if move.left == (TARGET,) or winning_moves(move.left)]


def play(numbers: Sequence[int], rng: random.Random, explore: bool) -> str:
    """A worked example. With `explore` its first move is any legal one, and so it often misses 24.

    A policy that has seen only wins learns to write `= 24` whatever the numbers come to.
    """
    state = tuple(sorted(numbers))
    terms = [(number, str(number)) for number in state]
    lines: list[str] = []
    while len(state) > 1:
        modest = [move for move in moves(state) if move.result <= MODEST]
        best = moves(state) if explore and not lines else winning_moves(state)
        move = rng.choice(best or modest or moves(state))
        a, b = (_take(terms, number) for number in (move.larger, move.smaller))
        expression = f"{a} {move.sign} {b}"
        terms.insert(0, (move.result, f"({expression})"))
        lines.append(str(move))
        state = move.left
    return "\n".join([*lines, f"{expression} = {state[0]}"])


def _take(terms: list[tuple[int, str]], number: int) -> str:
    return terms.pop([value for value, _ in terms].index(number))[1]
