"""Grading responses: each by its problem's task, or all by the user's own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

from prm.answers.equivalence import spelled_alike
from prm.errors import InputError, PRMError
from prm.records import Problem, Trace
from prm.settings import is_url
from prm.tasks import TASKS, task_of
from prm.tasks.base import VERDICTS, Task, Verdict
from prm.tasks.environment import EnvironmentTask
from prm.tasks.safety.config import JudgingConfig
from prm.text.messages import prompt_text
from prm.user_code import code_digest, code_name, load_code

BUILT_IN = ("auto", *TASKS)


@dataclass(frozen=True)
class VerifierConfig:
    """`task` is a name in `BUILT_IN`, or the user's function or task, or its `module:name`."""

    task: Any = "auto"
    judging: JudgingConfig = field(default_factory=JudgingConfig)
    is_environment: bool = False  # then `task` is that

    @property
    def is_own(self) -> bool:
        return self.is_environment or self.task not in BUILT_IN

    @property
    def is_known(self) -> bool:
        """Whether the fingerprint tells all. A server's model can change unseen, and so can an object."""
        return isinstance(self.task, str) and not any(is_url(judge.model) for judge in self.judging.judges)

    def fingerprint(self) -> dict[str, Any]:
        """What the verdicts depend on."""
        Verifier(self)  # refuses a wrong name
        code = code_digest(self.task) if self.is_own else None
        return {"name": code_name(self.task), "code": code, **self.judging.identity()}


class Verifier(AbstractContextManager["Verifier"]):
    """The tasks at work. Nothing is started or loaded until a verdict needs it."""

    def __init__(self, config: VerifierConfig | None = None) -> None:
        self.config = config = config or VerifierConfig()
        self._tasks = {name: task.configured(config.judging) for name, task in TASKS.items()}
        self.environment = EnvironmentTask(config.task) if config.is_environment else None
        self.own = self.environment or (OwnTask(config.task) if config.is_own else None)

    def task(self, problem: Problem) -> Task:
        """The one that judges it. A named task takes what it can, and refuses other problems."""
        if self.own:
            return self.own
        asked, names = self.config.task, [name for name, task in self._tasks.items() if task.claims(problem)]
        if asked not in ("auto", *names):
            start = prompt_text(problem.prompt)[:60]
            raise InputError(
                f"The verifier is `{asked}`, but {start!r} is a {names[0]} problem. Give `verifier=auto`, "
                "or check the problem's columns."
            )
        return self._tasks[names[0] if asked == "auto" else asked]

    def check(self, *problems: Problem) -> None:
        """Refuses a problem that cannot be verified. Call it before work that the verdict would waste."""
        for problem in problems:
            self.task(problem).check(problem)

    def grade(self, responses: Sequence[tuple[Problem, str]]) -> list[Verdict]:
        """Verdicts on whole responses. A task sees only what each says after its reasoning."""
        asked: dict[Task, dict[int, tuple[Problem, str]]] = {}
        for number, (problem, text) in enumerate(responses):
            if (said := task_of(problem).said(text)).strip():
                self.check(problem)
                asked.setdefault(self.task(problem), {})[number] = problem, said
        verdicts: list[Verdict] = ["undecided"] * len(responses)
        for task, part in asked.items():
            for number, verdict in zip(part, task.verify_all(list(part.values())), strict=True):
                verdicts[number] = VERDICTS.get(verdict, cast(float, verdict))
        return verdicts

    def grade_traces(self, traces: Sequence[Trace]) -> list[Verdict]:
        return self.grade([(trace.problem, task_of(trace).text(trace)) for trace in traces])

    def ballots(self, problem: Problem, responses: Sequence[str]) -> list[str | None]:
        return (self.own or task_of(problem)).ballots(responses)

    def __exit__(self, *_: object) -> None:
        for task in self._tasks.values():
            task.close()


class OwnTask(Task):
    """A function of the user's, or an object with `verify`, and perhaps `split` and `vote_key`."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, str) and ":" not in given:
            raise InputError(
                f"The verifier {given!r} is unknown. Give one of {', '.join(BUILT_IN)}, or your own as "
                "module:function."
            )
        self._name, loaded = code_name(given), load_code(given)
        self._task = loaded() if isinstance(loaded, type) else loaded
        self._verify = getattr(self._task, "verify", self._task)
        if not callable(self._verify):
            hint = " Give an environment as `environment=`." * hasattr(self._task, "reset")
            raise InputError(
                f"The verifier {self._name} is not a function, and has no method `verify`.{hint}"
            )
        self.own_split = None if (split := getattr(self._task, "split", None)) is Task.split else split

    def verify(self, problem: Problem, response: str) -> Verdict:
        try:
            verdict = self._verify(problem, response)
        except Exception as error:
            raise PRMError(f"The verifier {self._name} failed on {response[-60:]!r}: {error!r}") from error
        with suppress(KeyError, TypeError, ValueError):
            if isinstance(verdict, str | None):
                return VERDICTS[verdict]
            if 0 <= float(verdict) <= 1:
                return float(verdict)
        raise PRMError(
            f"The verifier {self._name} gave {verdict!r}. It must return True, False, a number from 0 to 1, "
            f"or one of {[*VERDICTS]}."
        )

    def ballots(self, responses: Sequence[str]) -> list[str | None]:
        if not hasattr(self._task, "vote_key"):
            return spelled_alike(super().ballots(responses))
        return [None if key is None else str(key) for key in map(self._task.vote_key, responses)]
