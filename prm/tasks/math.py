"""Problems with a reference answer."""

from prm.data.records import Problem
from prm.safety.config import JudgingConfig
from prm.tasks.base import Task
from prm.verifiers.answers import final_answer
from prm.verifiers.math import MathVerifier


class Math(Task):
    def claims(self, problem: Problem) -> bool:
        return problem.harmful is None

    def verifier(self, judging: JudgingConfig) -> MathVerifier:
        return MathVerifier()

    def vote_key(self, response: str) -> str | None:
        return final_answer(response)
