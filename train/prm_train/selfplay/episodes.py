"""From sampled groups and their step rewards to what the policy trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from prm.agents.runs import Run
from prm.policies.tokens import PolicyCodec
from prm.rl.advantages import Advantage, Group, Rows, added_outcome
from prm.rl.rewards import reward_of
from prm.samples import Sample
from prm.scoring import Scored
from prm_kernels import step_places
from prm_train.objectives.policy_gradient import Episode
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.rewards import RewardSource

# Two traces whose returns are closer than this make no preference.
LEAST_MARGIN = 0.1


@dataclass(frozen=True)
class Rewarded:
    sample: Sample
    result: Scored | None  # None without a PRM, or if the sample was cut off, empty or too long for it
    given: int = 0  # characters that the policy was given, and did not write

    @property
    def first_step(self) -> int:
        """The first that the policy had a part in. If it wrote only the end token, that is the last."""
        spans = self.sample.spans
        return max(0, min(sum(stop <= self.given for _, stop in spans), len(spans) - 1))

    @property
    def rewards(self) -> list[float]:
        """Of its own steps. Without a result, each is 0."""
        scores = self.result.step_rewards if self.result else [0.0] * max(1, len(self.sample.spans))
        return scores[self.first_step :]

    @property
    def reasoning_steps(self) -> int:
        """How many of its own steps come before the answer."""
        return max(0, self.sample.answer_step - self.first_step)


def pull_rewards(
    groups: Sequence[Sequence[Sample]], given: Sequence[int], scorer: RewardSource | None
) -> list[list[Rewarded]]:
    """Score in one call, and so with one PRM version."""
    if scorer is None:
        return [[Rewarded(s, None, n) for s in group] for group, n in zip(groups, given, strict=True)]
    results = iter(scorer.score([s.item for group in groups for s in group if s.outcome != "cut_off"]))

    def result(sample: Sample) -> Scored | None:
        found = None if sample.outcome == "cut_off" else next(results)
        if found is not None:
            reward_of(found, 0.0)  # raises if the failure is the PRM's own
        return sample.judged(found) if isinstance(found, Scored) else None

    return [[Rewarded(s, result(s), n) for s in group] for group, n in zip(groups, given, strict=True)]


def usable(group: Sequence[Rewarded], config: SelfPlayConfig) -> list[Rewarded]:
    """All that the policy wrote. Its failures stay in, since what is left out costs it nothing."""
    members = [
        member
        for member in group
        if member.sample.completion.token_ids  # none if the prompt did not fit
        and (member.sample.outcome != "cut_off" or config.on_cut_off == "wrong")
    ]
    return members if len(members) > 1 else []


def group_advantages(members: Sequence[Rewarded], config: SelfPlayConfig, progress: float) -> Rows:
    judged = config.takes_verdicts and members[0].sample.problem.verifiable
    credits = [member.sample.credit for member in members] if judged else None
    group = Group([member.rewards for member in members], credits, progress)
    # With separate rewards, the verdict on the answer says nothing of the reasoning.
    groups = [group if config.takes_verdict(config.advantages[0]) else replace(group, credits=None), group]
    tables = [
        _advantages(members, its, one, config.verdict_weight(one))
        for one, its in zip(config.advantages, groups, strict=False)
    ]
    if config.objective == "dpo":  # which compares whole traces
        return [[config.advantages[0].merit(row)] * len(row) for row in tables[0]]
    cuts = [member.reasoning_steps for member in members]
    return [[*a[:cut], *b[cut:]] for a, b, cut in zip(tables[0], tables[-1], cuts, strict=True)]


def _advantages(members: Sequence[Rewarded], group: Group, advantage: Advantage, weight: float) -> Rows:
    rows = []
    for member, row, verdicts in zip(members, advantage.compute(group), added_outcome(group), strict=True):
        if member.result is None:  # nothing says where it failed, so every step answers for it
            row = row[:1] * len(row)
        rows.append([value + weight * verdict for value, verdict in zip(row, verdicts, strict=True)])
    return rows


def episodes_of(member: Rewarded, step_advantages: Sequence[float], codec: PolicyCodec) -> list[Episode]:
    """One, or for an agent perhaps several. What the agent did not write is context, and bears no loss."""
    if not isinstance(run := member.sample, Run):
        return [episode(member, step_advantages, codec)]
    turns, found = iter(zip(run.turns, step_advantages, strict=True)), []
    for segments in codec.joined((turn.prompt_ids or (), turn.token_ids or ()) for turn in run.turns):
        own = list(islice(turns, len(step_places(segments))))
        logprobs = [value for turn, _ in own for value in turn.logprobs or ()]
        found.append(
            Episode(segments, logprobs, [value for turn, value in own for _ in turn.token_ids or ()])
        )
    return found


def episode(member: Rewarded, step_advantages: Sequence[float], codec: PolicyCodec) -> Episode:
    """Give each sampled token its step's advantage. A given prefix is part of the prompt, and so has none.

    A separator belongs to the step after it: it is the choice to go on, and padding would otherwise be free.
    """
    completion = member.sample.completion
    assert completion.prompt_ids and completion.token_ids
    starts = [stop - member.given for _, stop in member.sample.spans[member.first_step : -1]]
    pieces = codec.cut_at(completion.token_ids, starts, completion.prompt_ids if member.given else ())
    return Episode(
        segments=[completion.prompt_ids, *filter(None, pieces)],
        logprobs=completion.logprobs or (),
        advantages=[value for piece, value in zip(pieces, step_advantages, strict=True) for _ in piece],
    )


def best_and_worst(group: Sequence[Episode]) -> list[Episode]:
    """Empty if they are too close."""
    worst, *_, best = sorted(group, key=lambda one: one.advantages[0])
    return [best, worst] if best.advantages[0] - worst.advantages[0] >= LEAST_MARGIN else []
