"""From sampled groups and their step rewards to what the policy trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

from prm.policies.samples import Sample
from prm.policies.tokens import PolicyCodec
from prm.rl import advantages
from prm.scoring import Scored, StepScorer
from prm_train.objectives.policy_gradient import Episode
from prm_train.selfplay.config import Advantage, SelfPlayConfig

# Two traces whose returns are closer than this make no preference.
LEAST_MARGIN = 0.1
_FROM_STEPS = {
    "step": advantages.step,
    "to_go": advantages.to_go,
    "min": advantages.minimum,
    "last": advantages.last,
}


@dataclass(frozen=True)
class Rewarded:
    sample: Sample
    result: Scored | None  # None if it was cut off, or the PRM could not score it
    given: int = 0  # characters that the policy was given, and did not write

    @property
    def first_step(self) -> int:
        """The first that the policy had a part in. If it wrote only the end token, that is the last."""
        spans = self.sample.spans
        return max(0, min(sum(stop <= self.given for _, stop in spans), len(spans) - 1))

    @property
    def rewards(self) -> list[float]:
        """Of its own steps. Without a result, they serve only for their number, or as a chosen penalty."""
        scores = self.result.scores if self.result else [0.0] * max(1, len(self.sample.spans))
        return scores[self.first_step :]

    @property
    def reasoning_steps(self) -> int:
        """How many of its own steps come before the answer."""
        return max(0, self.sample.answer_step - self.first_step)


def pull_rewards(
    groups: Sequence[Sequence[Sample]], given: Sequence[int], scorer: StepScorer | None
) -> list[list[Rewarded]]:
    """Score in one call, and so with one PRM version."""
    if scorer is None:
        return [[Rewarded(s, None, n) for s in group] for group, n in zip(groups, given, strict=True)]
    results = iter(scorer.score([s.item for group in groups for s in group if s.outcome != "cut_off"]))

    def result(sample: Sample) -> Scored | None:
        found = None if sample.outcome == "cut_off" else next(results)
        return found if isinstance(found, Scored) else None

    return [[Rewarded(s, result(s), n) for s in group] for group, n in zip(groups, given, strict=True)]


def usable(group: Sequence[Rewarded], config: SelfPlayConfig) -> list[Rewarded]:
    """Those that have what the method needs. One that takes no verdict must not hear of them even here."""

    def complete(member: Rewarded) -> bool:
        sample = member.sample
        if sample.outcome == "cut_off":
            return config.on_cut_off == "wrong" and bool(sample.completion.token_ids)
        scored = member.result is not None or not config.needs_prm
        return scored and (sample.decided or not _takes_verdict(sample, config))

    members = list(filter(complete, group))
    return members if len(members) > 1 else []


def group_advantages(group: Sequence[Rewarded], config: SelfPlayConfig, progress: float) -> list[list[float]]:
    rows = _advantages(group, config.advantage, config, progress)
    if not config.answer_advantage:
        return rows
    answers = _advantages(group, config.answer_advantage, config, progress)
    cuts = [member.reasoning_steps for member in group]
    return [[*row[:cut], *answer[cut:]] for row, answer, cut in zip(rows, answers, cuts, strict=True)]


def _advantages(
    group: Sequence[Rewarded], advantage: Advantage, config: SelfPlayConfig, progress: float
) -> list[list[float]]:
    rewards = [member.rewards for member in group]
    correct = [member.sample.correct for member in group] if _takes_verdict(group[0].sample, config) else None
    if advantage == "blend":
        return advantages.blend(rewards, correct, progress)
    verdicts = advantages.outcome(rewards, correct or [False] * len(group))
    if advantage == "outcome":
        return verdicts
    return [
        [value + config.verdict_weight(advantage) * verdict for value, verdict in zip(*rows, strict=True)]
        for rows in zip(_FROM_STEPS[advantage](rewards), verdicts, strict=True)
    ]


def episode(member: Rewarded, step_advantages: Sequence[float], codec: PolicyCodec) -> Episode:
    """Give each sampled token its step's advantage. A given prefix is part of the prompt, and so has none."""
    completion = member.sample.completion
    assert completion.prompt_ids and completion.token_ids
    starts = [start - member.given for start, _ in member.sample.spans[member.first_step + 1 :]]
    pieces = codec.cut_at(completion.token_ids, starts, completion.prompt_ids if member.given else ())
    return Episode(
        segments=[completion.prompt_ids, *filter(None, pieces)],
        logprobs=completion.logprobs or (),
        advantages=[value for piece, value in zip(pieces, step_advantages, strict=True) for _ in piece],
    )


def best_and_worst(group: Sequence[Episode], advantage: Advantage) -> list[Episode]:
    """Empty if they are too close. The first advantage speaks for a whole trace; under `step`, the lowest."""

    def merit(one: Episode) -> float:
        return min(one.advantages) if advantage == "step" else one.advantages[0]

    worst, *_, best = sorted(group, key=merit)
    return [best, worst] if merit(best) - merit(worst) >= LEAST_MARGIN else []


def _takes_verdict(sample: Sample, config: SelfPlayConfig) -> bool:
    wanted = any(name in ("outcome", "blend") or config.verdict_weight(name) for name in config.advantages)
    return wanted and sample.problem.verifiable
