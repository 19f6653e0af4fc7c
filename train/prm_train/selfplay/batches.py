"""From groups of episodes to a batch for the objective, with the log-probabilities that it needs."""

from collections.abc import Sequence
from dataclasses import replace

from prm_train.objectives.base import Example
from prm_train.objectives.dpo import ReadPair
from prm_train.objectives.policy_gradient import Episode
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.episodes import best_and_worst
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.rank_group import RankGroup


def with_own_logprobs(groups: list[list[Episode]], ranks: RankGroup[PolicyTrainer]) -> list[list[Episode]]:
    """In place of a server's, which are before temperature, and of other kernels."""
    rows = iter(ranks.do(PolicyTrainer.logprobs, [one for group in groups for one in group], reference=False))
    return [[replace(one, logprobs=next(rows)) for one in group] for group in groups]


def training_batch(
    groups: list[list[Episode]], config: SelfPlayConfig, ranks: RankGroup[PolicyTrainer]
) -> Sequence[Example]:
    if config.objective == "dpo":
        return _preferences([one for group in groups for one in best_and_worst(group)], ranks)
    batch = [one for group in groups for one in group if config.kl or any(one.advantages)]
    if batch and config.kl:
        values = ranks.do(PolicyTrainer.logprobs, batch, reference=True)
        batch = [replace(one, reference=row) for one, row in zip(batch, values, strict=True)]
    return batch


def _preferences(ranked: list[Episode], ranks: RankGroup[PolicyTrainer]) -> list[ReadPair]:
    """`ranked` holds each better episode before its worse."""
    totals = list(map(sum, ranks.do(PolicyTrainer.logprobs, ranked, reference=True))) if ranked else []
    return [
        ReadPair(
            [ranked[i].segments[0], ranked[i].response, ranked[i + 1].response], totals[i] - totals[i + 1]
        )
        for i in range(0, len(ranked), 2)
    ]
