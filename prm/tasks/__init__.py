"""The kinds of problem. A new one is a `Task` in a file of its own, and a line in this table."""

from prm.records import Problem
from prm.tasks.base import Task
from prm.tasks.game24.task import Game24
from prm.tasks.math import Math
from prm.tasks.safety.task import Safety

# A problem belongs to the first that claims it.
TASKS: dict[str, Task] = {"safety": Safety(), "game24": Game24(), "math": Math()}


def task_name(problem: Problem) -> str:
    return next(name for name, task in TASKS.items() if task.claims(problem))


def task_of(problem: Problem) -> Task:
    return TASKS[task_name(problem)]
