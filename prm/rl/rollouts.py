"""From sampled token ids and a mask to a reward, and an advantage, for each token. For any trainer."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import fmean, median
from typing import Any, Literal

from prm.errors import InputError
from prm.rl import advantages
from prm.rl.rewards import as_prompt, reward_of, run_item, scorer_at
from prm.rl.tokens import TokenisedResponse
from prm.rl.turns import read_run
from prm.scorers.base import StepScorer
from prm.scoring import Aggregate, Failed, Scored
from prm.text.messages import Prompt, Tools, as_messages, prompt_text, uses_tools

Unit = Literal["step", "turn"]
OUTCOME_WEIGHT = advantages.ADVANTAGES["step"].outcome_weight or 0.0
_UNSCORABLE_AT_MOST = -1.0


@dataclass(frozen=True)
class TokenRewards:
    """What a PRM says of one rollout. If that could not be scored, it has no `ends` or `scores`."""

    per: Unit
    mask: list[bool]
    ends: list[int]  # the position of each step's or turn's last token
    scores: list[float]
    reward: float  # one number for the whole
    counts: dict[str, float]  # a 0 or 1 for each way of being unscorable

    @property
    def rewards(self) -> list[float]:
        """One for each token: a score at each of the `ends`, and else 0."""
        at = dict(zip(self.ends, self.scores, strict=True))
        if not at and any(self.mask):
            at = {len(self.mask) - 1 - self.mask[::-1].index(True): self.reward}
        return [at.get(position, 0.0) for position in range(len(self.mask))]


class Rollout:
    """One response, as the `item` that a scorer gets, and the way back from its result to the tokens."""

    def __init__(self, tokenizer: Any, prompt: Prompt, response: TokenisedResponse, per: Unit) -> None:
        if per not in ("step", "turn"):
            raise InputError(f"`per=` must be 'step' or 'turn', and not {per!r}.")
        if per == "step" and len(response.turns) > 1:
            raise InputError(f"A rollout has {len(response.turns)} turns, so score it with `per='turn'`.")
        self._response, self._per = response, per
        self.item = (
            run_item(prompt, read_run(tokenizer, prompt, response))
            if per == "turn"
            else {"prompt": prompt, "response": response.text, "finished": True}
        )

    def rewarded(self, result: Scored | Failed, unscorable: float | None) -> TokenRewards:
        response, ends, scores = self._response, list[int](), list[float]()
        if isinstance(result, Scored) and self._per == "turn":
            ends, scores = [turn.stop - 1 for turn in response.turns], result.step_rewards
        elif isinstance(result, Scored):
            ends, rewards = sorted(set(response.step_ends(result))), response.rewards(result)
            scores = [rewards[end] for end in ends]
        return TokenRewards(self._per, response.mask, ends, scores, *reward_of(result, unscorable))


def token_rewards(
    scorer: str | StepScorer | None,
    tokenizer: Any,
    prompts: Sequence[Any],
    token_ids: Sequence[Iterable[int]],
    masks: Sequence[Iterable[int]] | None = None,
    *,
    tools: Tools | None = None,
    per: Unit | None = None,
    aggregate: Aggregate = "min",
    unscorable: float | None = 0.0,
) -> list[TokenRewards]:
    """Score some rollouts in one call. Each has a prompt, the ids that follow it, and perhaps a mask.

    `tokenizer` is the policy's. A mask is 1 at the tokens that it wrote, and each run of ones is a turn.
    By default a prompt's rollouts are scored `per` turn if it has tools or one of them has several turns.
    """
    given: Sequence[Iterable[int] | None] = [None] * len(token_ids) if masks is None else masks
    if isinstance(prompts, str) or not len(prompts) == len(token_ids) == len(given):
        raise InputError(
            "The prompts, the token ids and any masks must be lists of the same length, with an entry for "
            "each rollout."
        )
    asked = [as_prompt(prompt, tools) for prompt in prompts]
    responses = [TokenisedResponse(tokenizer, ids, mask) for ids, mask in zip(token_ids, given, strict=True)]
    pairs = list(zip(asked, responses, strict=True))
    # An agent that answers at once is scored as the others are, or the difference could pay it.
    agents = {prompt_text(p) for p, one in pairs if len(one.turns) > 1 or uses_tools(as_messages(p))}
    rollouts = [
        Rollout(tokenizer, prompt, response, per or ("turn" if prompt_text(prompt) in agents else "step"))
        for prompt, response in pairs
    ]
    results = scorer_at(scorer).score([one.item for one in rollouts], aggregate)
    return [one.rewarded(result, unscorable) for one, result in zip(rollouts, results, strict=True)]


def token_advantages(
    group: Sequence[TokenRewards],
    outcomes: Sequence[float | None] | None = None,
    *,
    outcome_weight: float = OUTCOME_WEIGHT,
    outcome_advantages: Sequence[float] | None = None,
    to_go: bool | None = None,
) -> list[list[float]]:
    """For the rollouts of one problem: each token gets its step's or turn's advantage, and a masked one 0.

    `outcomes` are a verifier's rewards: 1 or more for a success, 0 or less for a failure, None if unknown.
    They are normalised in the group and added, unless the trainer gives its own `outcome_advantages`.
    Steps get the advantage `step` and turns get `to_go`, unless `to_go=` says otherwise.
    """
    if len({one.per for one in group}) > 1:
        raise InputError(
            "Some rollouts of a group were scored by steps and others by turns, so their scores cannot be "
            "compared. Score a group in one call, or give `per='turn'`."
        )
    if any(given is not None and len(given) != len(group) for given in (outcomes, outcome_advantages)):
        raise InputError(f"A group of {len(group)} rollouts needs as many outcomes.")
    if not group:
        return []
    scores = [one.scores or [0.0] for one in group]
    verdicts = _filled(outcomes)
    if outcome_advantages is None:
        outcome_advantages = [row[0] for row in advantages.outcome(advantages.Group(scores, verdicts))]
    rows = [
        [outcome_weight * value * _share(value, number, scores)] * len(scores[number])
        for number, value in enumerate(outcome_advantages)
    ]
    if scored := [number for number, one in enumerate(group) if one.scores]:
        credits = verdicts and [min(1.0, max(0.0, verdicts[number])) for number in scored]
        # Under `step`, an agent can learn to put off a hard turn for an easy one.
        to_go = group[0].per == "turn" if to_go is None else to_go
        compute = advantages.to_go if to_go else advantages.step
        dense = compute(advantages.Group([scores[number] for number in scored], credits))
        for number, row in zip(scored, dense, strict=True):
            rows[number] = [a + b for a, b in zip(rows[number], row, strict=True)]
        # What cannot be scored gets less than anything that can, so that it never pays.
        lowest = min(_UNSCORABLE_AT_MOST, *map(min, rows))
        rows = [row if one.scores else [lowest] for one, row in zip(group, rows, strict=True)]
    # The end token belongs to the last step, or stopping would never be learned.
    return [
        [row[min(bisect_left(one.ends, at), len(row) - 1)] if own else 0.0 for at, own in enumerate(one.mask)]
        for one, row in zip(group, rows, strict=True)
    ]


def _filled(outcomes: Sequence[float | None] | None) -> list[float] | None:
    """An unknown outcome counts as the mean of the known ones, so that it neither pays nor costs."""
    if outcomes is None or not (known := [float(one) for one in outcomes if one is not None]):
        return None
    if not all(map(isfinite, known)):
        raise InputError(f"An outcome must be a finite number or None, but the outcomes are {known}.")
    return [fmean(known) if one is None else float(one) for one in outcomes]


def _share(advantage: float, number: int, scores: list[list[float]]) -> float:
    """As in `added_outcome`, a good rollout that is longer than the others spreads its credit."""
    usual = median([len(other) for other in scores[:number] + scores[number + 1 :]] or [1])
    return min(1.0, usual / len(scores[number])) if advantage > 0 else 1.0
