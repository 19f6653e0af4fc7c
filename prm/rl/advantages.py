"""From one group's rewards to an advantage for each step of each trace. All [traces][steps].

A new advantage is a function here, and a line in `ADVANTAGES`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median, pstdev
from typing import Literal

from prm.rl.prime import Rows, TokenAdvantage, blame, rloo

# Scores that barely differ would otherwise have their noise scaled up to full-size advantages.
MIN_SPREAD = 0.05
# Brings differences of rewards from 0 to 1 to the size of normalised verdicts.
SCALE = 2.0
# The chance of an error that the PRM shows no sign of, spread evenly over the steps.
DOUBT = 0.1
DISCOUNT = 0.9
SOFTNESS = 0.1
FINAL_OUTCOME_WEIGHT = 0.1


@dataclass(frozen=True)
class Group:
    """The samples of one problem."""

    scores: Sequence[Sequence[float]]
    credits: Sequence[float] | None = None  # 1 for a correct one; None if no verdict is to reach the policy
    progress: float = 0.0  # of the run, from 0 to 1

    @property
    def verdicts(self) -> list[float]:
        return [float(right) for right in self.credits or [False] * len(self.scores)]

    @property
    def rewards(self) -> Rows:
        """The scores, with the last one times the verifier's credit."""
        rights = self.credits or [True] * len(self.scores)
        return [[*steps[:-1], steps[-1] * right] for steps, right in zip(self.scores, rights, strict=True)]


def outcome(group: Group) -> Rows:
    """Plain GRPO on the verifier."""
    return _to_every_step(group, _normalise(group.verdicts))


def added_outcome(group: Group) -> Rows:
    """`outcome`, to add to step rewards. A right trace that is longer than the others spreads its credit."""
    rows = outcome(group)
    for number, row in enumerate(rows):
        usual = median([len(other) for other in rows[:number] + rows[number + 1 :]] or [len(row)])
        if row[0] > 0 and len(row) > usual:
            rows[number] = [row[0] * usual / len(row)] * len(row)
    return rows


def rft(group: Group) -> Rows:
    """Rejection-sampling fine-tuning: train on the correct samples alone."""
    return _to_every_step(group, [float(credit == 1) for credit in group.verdicts])


def last(group: Group) -> Rows:
    """GRPO on an outcome reward model, which scores a trace at its last step."""
    return _to_every_step(group, _normalise([steps[-1] for steps in group.rewards]))


def blend(group: Group) -> Rows:
    """O1-CODER's mix. The verdict's weight falls from 1 to 0.1 over the run; without verdicts it is 0.

    Each score is lowered to the worst, since stopping early or padding would otherwise raise their mean.
    """
    weight = 1 - (1 - FINAL_OUTCOME_WEIGHT) * group.progress if group.credits else 0
    returns = [
        weight * right + (1 - weight) * min(steps) * fmean(DISCOUNT**j for j in range(1, len(steps) + 1))
        for steps, right in zip(group.rewards, group.verdicts, strict=True)
    ]
    return _to_every_step(group, _normalise(returns))


def step(group: Group) -> Rows:
    """A trace's worth is its lowest score so far, and each step answers for how far it lowers that.

    The steps before an error share a credit that makes the sum the trace's final worth less the group's mean.
    So more steps earn nothing, and neither do those after an error.
    """
    worths = _worths(group)
    credit = worths[0][0] - fmean(worth[-1] for worth in worths)
    rows = []
    for worth in worths:
        share = credit / (sum(worth[:-1]) or 1)
        rows.append([SCALE * (after - before + share * before) for before, after in pairwise(worth)])
    return rows


def to_go(group: Group) -> Rows:
    """A step gets its trace's final worth, less the worth before it times the share that the group keeps.

    That baseline does not depend on how many steps follow, so going on never beats stopping.
    """
    worths = _worths(group)
    kept = fmean(worth[-1] for worth in worths) / (worths[0][0] or 1)
    return [[SCALE * (worth[-1] - kept * before) for before in worth[:-1]] for worth in worths]


def minimum(group: Group) -> Rows:
    """PURE: a trace's return is its worst step's, and the steps up to that one answer for it."""
    returns = [min(steps) for steps in group.rewards]
    rows = []
    for own, steps in zip(returns, group.rewards, strict=True):
        lead = SCALE * sum(own - other for other in returns) / max(1, len(returns) - 1)
        remaining = _sums_to_go([math.exp(-2 * reward / SOFTNESS) for reward in steps])
        rows.append([lead * weight / remaining[0] for weight in remaining])
    return rows


@dataclass(frozen=True)
class Advantage:
    """A function from a group to a number for each step, and what a trainer must know about it."""

    compute: Callable[[Group], Rows]
    # What it reads of a PRM. Only one that is read at every step is retrained on step labels.
    reads: Literal["steps", "last", "nothing"] = "steps"
    # How much of `outcome` is added by default. None if it uses the verdicts itself.
    outcome_weight: float | None = 0.0
    # From a trace's advantages to one number, by which DPO compares it with the others.
    merit: Callable[[Sequence[float]], float] = lambda values: values[0]
    # If set, self-play learns an implicit PRM as it goes, and this takes the place of `compute`.
    of_tokens: TokenAdvantage | None = None


ADVANTAGES = {
    "step": Advantage(step, outcome_weight=0.5, merit=sum),
    "to_go": Advantage(to_go),
    "min": Advantage(minimum),
    "blend": Advantage(blend, outcome_weight=None),
    "last": Advantage(last, reads="last"),
    "outcome": Advantage(outcome, reads="nothing", outcome_weight=None),
    "rft": Advantage(rft, reads="nothing", outcome_weight=None),
    "prime": Advantage(rft, reads="nothing", outcome_weight=None, of_tokens=blame),
    "prime_rloo": Advantage(outcome, reads="nothing", outcome_weight=None, of_tokens=rloo),
}


def _worths(group: Group) -> Rows:
    """Before each trace's first step, where all are alike, and after each step."""
    start = max(steps[0] for steps in group.scores)
    worths = [list(accumulate(steps, min, initial=start)) for steps in group.scores]
    for number, credit in enumerate(group.credits or ()):
        if credit < 1:
            pairs = zip(worths[number], _given_an_error(worths[number]), strict=True)
            worths[number] = [credit * whole + (1 - credit) * wrong for whole, wrong in pairs]
    return worths


def _given_an_error(worth: list[float]) -> list[float]:
    """Stretched to end at 0. What the PRM missed falls on the steps that it doubted most, not on the last."""
    doubt = DOUBT * worth[-1] / (len(worth) - 1)
    remaining = _sums_to_go([before - after + doubt for before, after in pairwise(worth)])
    return [worth[0] * left / (remaining[0] or 1) for left in [*remaining, 0.0]]


def _sums_to_go(values: Sequence[float]) -> list[float]:
    return list(accumulate(reversed(values)))[::-1]


def _normalise(values: Sequence[float]) -> list[float]:
    if min(values) == max(values):
        return [0.0] * len(values)
    mean, spread = fmean(values), max(pstdev(values), MIN_SPREAD)
    return [(value - mean) / spread for value in values]


def _to_every_step(group: Group, values: Sequence[float]) -> Rows:
    return [[value] * len(steps) for steps, value in zip(group.scores, values, strict=True)]
