"""The kinds of problem. A new one is a `Task` in a file of its own, and a line in this table."""

from prm.records import Problem, Trace
from prm.tasks.base import Task
from prm.tasks.game24.task import Game24
from prm.tasks.math import Math
from prm.tasks.safety.task import Safety

# A problem belongs to the first that claims it.
TASKS: dict[str, Task] = {"safety": Safety(), "game24": Game24(), "math": Math()}


def task_of(record: Problem | Trace) -> Task:
    problem = record.problem
    return next(task for task in TASKS.values() if task.claims(problem))


def ends_right(trace: Trace) -> bool | None:
    return task_of(trace).ends_right(trace)


def identity(problem: Problem) -> str:
    return task_of(problem).identity(problem)
