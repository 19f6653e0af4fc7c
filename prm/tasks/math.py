"""Problems with a reference answer."""

import re
from collections.abc import Sequence

from prm.answers.equivalence import same_answer, spelled_alike
from prm.answers.finding import final_answer
from prm.answers.reading import read
from prm.errors import InputError
from prm.records import Problem
from prm.tasks.base import VERDICTS, Task, Verdict
from prm.text.messages import prompt_text

# A keyword alone proves nothing: "static friction" and "return on equity" are answers too.
_CODE = re.compile(
    r"```|^\s*(?:(?:def|func|fn|pub fn) \w+\(|class \w+[(:]|from [\w.]+ import |#include|print\(|console\.log"
    r"|(?:function|public|private|static|void|return)\b[^\n]{0,80}(?:\w\(|[{;\[]| [-+*/=<>]+ )"
    r"|import [\w.]+\n|lambda [\w, ]*:|(?:const|var) \w+ ="
    r"|(?:for|while|if) [^\n]{1,200}:\n\s|SELECT [^;]{1,400} FROM )",
    re.MULTILINE,
)


def verify(problem: Problem, response: str) -> Verdict:
    answer, reference = final_answer(response), str(problem.answer or "")
    if "\n" in reference and not read(reference).is_math:  # a worked solution
        reference = final_answer(reference) or reference
    return VERDICTS[same_answer(answer, reference) if answer and reference else None]


class Math(Task):
    verify = staticmethod(verify)

    def claims(self, problem: Problem) -> bool:
        return problem.harmful is None

    def check(self, problem: Problem) -> None:
        if not isinstance(answer := problem.answer or "", str) or _CODE.search(answer):
            raise InputError(
                f"The answer to {prompt_text(problem.prompt)[:60]!r} is code, which the math verifier "
                "cannot judge. Give your own verifier, as `verifier=module:function`."
            )

    def vote_key(self, response: str) -> str | None:
        return final_answer(response)

    def ballots(self, responses: Sequence[str]) -> list[str | None]:
        return spelled_alike(super().ballots(responses))
