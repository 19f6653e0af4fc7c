"""The Game of 24 as a task."""

import random
from contextlib import AbstractContextManager, nullcontext

from prm.records import Problem
from prm.tasks.base import Task, Verifier
from prm.tasks.game24 import solver
from prm.tasks.game24.verifier import closing_equation, puzzle_numbers, verify
from prm.tasks.safety.config import JudgingConfig
from prm.text.marks import after_thinking

# One example in so many opens with a move at random.
EXPLORING = 3
SHUFFLED_SHARE = 0.5


class Game24(Task):
    def claims(self, problem: Problem) -> bool:
        return problem.answer in (None, str(solver.TARGET)) and puzzle_numbers(problem) is not None

    def verifier(self, judging: JudgingConfig) -> AbstractContextManager[Verifier]:
        return nullcontext(verify)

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
