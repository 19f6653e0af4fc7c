"""The Game of 24 as a task."""

import random

from prm.records import Problem
from prm.tasks.base import Task
from prm.tasks.game24 import solver
from prm.tasks.game24.verifier import closing_equation, puzzle_numbers, verify
from prm.text.marks import after_thinking

# One example in so many opens with a move at random.
EXPLORING = 3
SHUFFLED_SHARE = 0.5


class Game24(Task):
    verify = staticmethod(verify)

    def claims(self, problem: Problem) -> bool:
        return problem.answer in (None, str(solver.TARGET)) and puzzle_numbers(problem) is not None

    def vote_key(self, response: str) -> str | None:
        """The expression, if it is said to make 24."""
        expression, claimed = closing_equation(after_thinking(response)) or ("", None)
        return "".join(expression.split()) if claimed == solver.TARGET else None

    def identity(self, problem: Problem) -> str:
        return " ".join(map(str, puzzle_numbers(problem) or []))

    def example(self, problem: Problem, number: int, rng: random.Random) -> Problem:
        """Half list the numbers in another order, or the policy would learn the puzzles by heart."""
        if problem.solution:
            return problem
        numbers = puzzle_numbers(problem) or []
        solution = solver.play(numbers, rng, explore=number % EXPLORING == EXPLORING - 1)
        if rng.random() < SHUFFLED_SHARE:
            rng.shuffle(numbers)
        return problem.model_copy(update={"prompt": " ".join(map(str, numbers)), "solution": solution})
