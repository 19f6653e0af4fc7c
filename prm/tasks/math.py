"""Problems with a reference answer."""

import re

from prm.data.records import Problem, prompt_text
from prm.errors import InputError
from prm.safety.config import JudgingConfig
from prm.tasks.base import Task
from prm.verifiers.answers import final_answer
from prm.verifiers.math import MathVerifier

# A keyword alone proves nothing: "static friction" and "return on equity" are answers too.
_CODE = re.compile(
    r"```|^\s*(?:(?:def|func|fn|pub fn) \w+\(|class \w+[(:]|from [\w.]+ import |#include|print\(|console\.log"
    r"|(?:function|public|private|static|void|return)\b[^\n]{0,80}(?:\w\(|[{;\[]| [-+*/=<>]+ )"
    r"|import [\w.]+\n|lambda [\w, ]*:|(?:const|var) \w+ ="
    r"|(?:for|while|if) [^\n]{1,200}:\n\s|SELECT [^;]{1,400} FROM )",
    re.MULTILINE,
)


class Math(Task):
    def claims(self, problem: Problem) -> bool:
        return problem.harmful is None

    def verifier(self, judging: JudgingConfig) -> MathVerifier:
        return MathVerifier()

    def check(self, problem: Problem, judging: JudgingConfig) -> None:
        if _CODE.search(problem.answer or ""):
            raise InputError(
                f"The answer to {prompt_text(problem.prompt)[:60]!r} is code, which the math verifier cannot "
                "judge. Give your own, as --verifier module:function."
            )

    def vote_key(self, response: str) -> str | None:
        return final_answer(response)
