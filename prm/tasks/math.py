"""Problems with a reference answer."""

import re

from prm.data.records import Problem, prompt_text
from prm.errors import InputError
from prm.safety.config import JudgingConfig
from prm.tasks.base import Task
from prm.verifiers.answers import final_answer
from prm.verifiers.math import MathVerifier

_CODE = re.compile(
    r"```|^\s*(?:def \w+\(|class \w+[(:]|import \w|from [\w.]+ import |#include"
    r"|function\b[^\n]{0,80}\{|(?:pub )?fn \w+|func \w+\("
    r"|(?:public|private|static|void) \w+|return \S|lambda [\w, ]*:|print\(|console\.log"
    r"|(?:const|var) \w+ ="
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
