"""How well a PRM tells an agent's failed runs from its good ones, beside their length alone."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from prm.errors import InputError
from prm.records import Trace
from prm.results import Result
from prm.scoring import Failed, Scored
from prm.stats import Draws, Interval, StepRanking, bootstrap, middle


class RunReport(Result):
    """An AUROC is the chance that a good run gets more than a failed one. None if either kind is absent."""

    problems: int
    good: int
    failed: int
    auroc: float | None  # of the reward
    last_auroc: float | None  # of the last turn's score
    length_auroc: float | None  # of having few turns, or of having many if that tells more
    unscored: int  # runs that the PRM could not score, such as those too long for it; each counts against it
    intervals: dict[str, Interval]
    draws: Draws = Field(exclude=True, repr=False)


class RunFigures:
    """Takes one problem's runs after another's."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, bool, float, float, int]] = []
        self._problems, self._failures = 0, list[str]()

    def add(self, runs: Sequence[tuple[Trace, Scored | Failed]]) -> None:
        for run, result in runs:
            if isinstance(result, Failed):
                self._failures.append(result.error.message)
            worst = float(not run.correct)
            reward, last = (
                (result.reward, result.scores[-1]) if isinstance(result, Scored) else (worst, worst)
            )
            self._rows.append((self._problems, bool(run.correct), reward, last, len(run.steps)))
        self._problems += 1

    def report(self) -> RunReport:
        if len(self._failures) == len(self._rows):
            raise InputError(f"No run could be scored. {self._failures[0]}")
        owners, good, rewards, last, turns = map(np.array, zip(*self._rows, strict=True))
        everyone = np.ones(len(good))
        lengths = (StepRanking(sign * turns, good) for sign in (-1.0, 1.0))
        rankings = {
            "auroc": StepRanking(rewards, good),
            "last_auroc": StepRanking(last, good),
            "length_auroc": max(lengths, key=lambda one: one.auroc(everyone) or 0),
        }

        def measure(drawn: np.ndarray) -> dict[str, float | None]:
            return {name: one.auroc(drawn[owners]) for name, one in rankings.items()}

        draws = bootstrap(measure, self._problems, figures := measure(np.ones(self._problems)))
        counts = {"good": good.sum(), "failed": (~good).sum(), "unscored": len(self._failures)}
        return RunReport.model_validate(
            figures | counts | {"problems": self._problems, "intervals": middle(draws), "draws": draws}
        )
