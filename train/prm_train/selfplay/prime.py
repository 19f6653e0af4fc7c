"""PRIME's part of an update: the rewards of a PRM that has not seen the batch, and then its lesson."""

import math
from collections.abc import Sequence
from dataclasses import replace

from prm.errors import Diverged
from prm.rl.prime import TokenAdvantage, Tokens, ranking_accuracy
from prm_train.objectives.policy_gradient import Episode
from prm_train.objectives.prime import Graded
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.rank_group import RankGroup


def with_prime_rewards(
    groups: list[list[Episode]],
    credits: Sequence[Sequence[float]],
    advantage: TokenAdvantage,
    ranks: RankGroup[PolicyTrainer],
) -> tuple[list[list[Episode]], list[Graded], dict[str, float]]:
    """The episodes with new advantages, what the PRM is to learn from them, and how well it foresaw that."""
    flat = [one for group in groups for one in group]
    values = ranks.do(PolicyTrainer.prm_logprobs, flat)
    if not all(math.isfinite(value) for row in values for value in row):
        raise Diverged("PRIME's PRM has diverged: its rewards are not numbers. Try a lower prime.lr.")
    rows = iter(values)
    tokens = [
        [Tokens(next(rows), one.logprobs, credit) for one, credit in zip(*pair, strict=True)]
        for pair in zip(groups, credits, strict=True)
    ]
    rewarded = [
        [replace(one, advantages=row) for one, row in zip(*pair, strict=True)]
        for pair in zip(groups, advantage(tokens), strict=True)
    ]
    graded = [
        Graded(one.segments, credit, sum(one.logprobs))
        for one, credit in zip(flat, (credit for group in credits for credit in group), strict=True)
    ]
    names = {"prm_accuracy": False, "prm_ratio_accuracy": True}
    found = {name: ranking_accuracy(tokens, reference) for name, reference in names.items()}
    return rewarded, graded, {name: value for name, value in found.items() if value is not None}
