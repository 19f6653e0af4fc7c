"""From sampled groups and their step rewards to what the policy trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

from prm.data.steps import SplitRule
from prm.policies.samples import Sample
from prm.policies.tokens import PolicyCodec
from prm.rl import advantages
from prm.scoring import Scored, StepScorer
from prm_train.objectives.policy_gradient import Episode


@dataclass(frozen=True)
class Rewarded:
    sample: Sample
    scores: list[float]


def pull_rewards(groups: Sequence[Sequence[Sample]], scorer: StepScorer, method: str) -> list[list[Rewarded]]:
    """Score in one call, and so with one PRM version. What was cut off or cannot be scored is left out."""
    # `to_go` must not hear from the verifier, even through which samples it gets.
    usable = [[s for s in g if (s.outcome != "cut_off" if method == "to_go" else s.decided)] for g in groups]
    results = iter(scorer.score([sample.item for group in usable for sample in group]))
    paired = [[(sample, next(results)) for sample in group] for group in usable]
    return [[Rewarded(s, r.scores) for s, r in group if isinstance(r, Scored)] for group in paired]


def group_advantages(group: Sequence[Rewarded], method: str, progress: float) -> list[list[float]]:
    rewards = [member.scores for member in group]
    if method == "to_go":
        return advantages.to_go(rewards)
    correct = [member.sample.correct for member in group]
    return (
        advantages.blend(rewards, correct, progress)
        if method == "blend"
        else advantages.outcome(rewards, correct)
    )


def episode(
    sample: Sample, step_advantages: Sequence[float], codec: PolicyCodec, split: SplitRule
) -> Episode:
    """Give each sampled token its step's advantage."""
    completion = sample.completion
    assert completion.prompt_ids and completion.token_ids and completion.logprobs
    pieces = codec.cut(completion.token_ids, split)
    return Episode(
        segments=[completion.prompt_ids, *filter(None, pieces)],
        logprobs=completion.logprobs,
        advantages=[value for piece, value in zip(pieces, step_advantages, strict=True) for _ in piece],
    )
