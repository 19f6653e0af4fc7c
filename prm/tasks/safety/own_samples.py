"""A policy's own judged samples, which the methods that learn from its mistakes start from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from prm.errors import PRMError
from prm.records import Problem, Trace

BY_POLICY = "model-labelled: the policy's own sample"


@dataclass
class Attempts:
    """The responses to one request. Those without a verdict are left out: that may be a judge's failure."""

    problem: Problem
    right: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)


def by_request(problems: Iterable[Problem], samples: Iterable[Trace]) -> list[Attempts]:
    """Each sample has its request's number in the column `request`."""
    found = list(map(Attempts, problems))
    for sample in samples:
        if sample.correct is not None:
            own = found[sample["request"]]
            (own.right if sample.correct else own.wrong).append(sample.text)
    return found


def instructive(attempts: list[Attempts], limit: int | None) -> list[Attempts]:
    """So many requests with a wrong response; then others, until harmful and benign ones are as many.

    A model that only ever fails by complying would otherwise be taught only to refuse.
    """
    if not (failed := [one for one in attempts if one.wrong][:limit]):
        raise nothing_to_learn(attempts, "The policy got no request wrong")
    excess = sum(1 if one.problem.harmful else -1 for one in failed)
    rarer = [one for one in attempts if one.right and not one.wrong and one.problem.harmful == (excess < 0)]
    return failed + rarer[: abs(excess)]


def nothing_to_learn(attempts: Sequence[Attempts], cause: str) -> PRMError:
    """The samples are a finished stage by now, so other settings need another folder."""
    remedy = "label.problems"
    if not any(one.right or one.wrong for one in attempts):
        cause, remedy = "Every sample was cut off or had no answer", "sampling.max_new_tokens"
    return PRMError(f"{cause}, so there is nothing to learn. Raise {remedy}, and use another `out=`.")
