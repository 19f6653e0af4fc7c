"""A second opinion on disputed labels, from more rollouts or from a reviewer. None means undecided."""

import math
from collections.abc import Sequence

from prm.labelling.evidence import Tally
from prm.labelling.reviewer import Reviewer
from prm.policies.base import Request
from prm.records import Trace
from prm.samples import Solver
from prm.settings import derive_seed

# The accepted chance that a sound step's rollouts fall so far by accident.
DOUBT = 0.05

Case = tuple[Trace, int]  # and its step


def by_rollouts(solver: Solver, cases: Sequence[Case], rollouts: int, seed: int) -> list[bool | None]:
    """Compares the rollouts from before each step with those from after it.

    Asking whether any ends right would not do: the more rollouts, the more wrong steps get lucky.
    """
    samples = solver.adopt([trace for trace, _ in cases])
    asked = [
        (sample.problem, Request(sample.problem.prompt, prefix, rollouts, derive_seed(seed, number, prefix)))
        for number, (sample, (_, step)) in enumerate(zip(samples, cases, strict=True))
        for prefix in ["", *sample.prefixes][step : step + 2]
    ]
    tallies = map(Tally, solver.sample([problem for problem, _ in asked], [one for _, one in asked]))
    opinions = []
    for sample, (_, step) in zip(samples, cases, strict=True):
        before = next(tallies)
        # Every rollout from the last step ends as the trace does.
        opinions.append(
            sound(before, next(tallies) if sample.prefixes[step:] else Tally([sample] * rollouts))
        )
    return opinions


def sound(before: Tally, after: Tally) -> bool | None:
    """A sound step leaves the problem no harder. Both have the same number of rollouts."""
    if before.value is None or after.value is None:
        return None
    total = before.right + after.right
    by_chance = sum(math.comb(total, right) for right in range(after.right + 1)) / 2**total
    if 2 * after.right <= before.right and by_chance <= DOUBT:
        return False
    # A few successes may be luck on both sides.
    return True if after.right >= max(before.right, after.tried / 4) else None


def by_reviewer(reviewer: Reviewer, cases: Sequence[Case]) -> list[bool | None]:
    """An error that it finds earlier says nothing of the step."""
    errors = reviewer.first_errors([trace for trace, _ in cases])
    return [
        None if error == "unknown" or (error is not None and error < step) else error != step
        for (error, _), (_, step) in zip(errors, cases, strict=True)
    ]
