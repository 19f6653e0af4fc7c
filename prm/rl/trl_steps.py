"""TRL's GRPO trainer, with an advantage for each step or turn. Written against TRL 1.20.0.

TRL's loss takes advantages for each token from a subclass, but only its private methods can supply them.
"""

from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from torch import Tensor
from trl import GRPOTrainer  # type: ignore[import-not-found]

from prm.errors import InputError
from prm.rl.rewards import as_prompt, scorer_at, unscorable_shares
from prm.rl.rollouts import OUTCOME_WEIGHT, TokenRewards, token_advantages, token_rewards
from prm.rl.trl import offered_tools
from prm.scorers.base import StepScorer


class StepGRPOTrainer(GRPOTrainer):
    """It takes `GRPOTrainer`'s arguments, and a `scorer`: a service's URL, a critic or a loaded scorer.

    Any `reward_funcs`, and an environment's `get_reward`, give the outcome. TRL's own advantage from them is
    added, times `outcome_weight`. `to_go` is as in `token_advantages`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        *more: Any,
        scorer: str | StepScorer | None = None,
        outcome_weight: float = OUTCOME_WEIGHT,
        to_go: bool | None = None,
        **options: Any,
    ) -> None:
        if not outcome_weight >= 0:
            raise InputError(f"`outcome_weight=` must be 0 or more, and not {outcome_weight}.")
        self.scorer, self.outcome_weight, self.to_go = scorer_at(scorer), outcome_weight, to_go
        self._masks: list[list[int]] | None = None
        self._rewarded: list[TokenRewards] = []
        self._outcomes: list[float | None] = []

        def prm(**_: Any) -> list[float]:
            return [one.reward for one in self._rewarded]

        # TRL wants a reward function. Ours stands in for the log, and is no part of the outcome.
        self._stand_ins = int(not reward_funcs)
        super().__init__(model, reward_funcs or prm, *more, **options)
        if self._stand_ins and len(self.reward_funcs) > 1:
            self.reward_weights[0] = 0
        if self.args.importance_sampling_level != "token":
            raise InputError(
                "Sequence-level importance sampling gives all the steps of a completion the same credit. "
                "Set importance_sampling_level='token', or use GRPOTrainer with TRLReward."
            )

    def _generate(self, prompts: list[Any]) -> Any:
        generated = super()._generate(prompts)
        self._masks = generated[2]  # as sampled: `mask_truncated_completions` later blanks some
        return generated

    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: list[Any], completions: Any, ids: list[list[int]]
    ) -> Tensor:
        if self.rollout_func and not self.tools:
            tools = [row.get("tools") for row in inputs]
        else:
            places = self.environments or [None] * len(prompts)
            tools = [offered_tools(self._standalone_tools, place) for place in places]
        self._rewarded = token_rewards(
            self.scorer,
            self._tokenizer,
            list(map(as_prompt, prompts, tools)),
            ids,
            self._masks,
            per="step" if self._masks is None else "turn",
        )
        for name, share in unscorable_shares([one.counts for one in self._rewarded]).items():
            self._log_metric(name, share)
        if not self._stand_ins:
            self._log_metric("rewards/prm/mean", fmean(one.reward for one in self._rewarded))
        rewards = super()._calculate_rewards(inputs, prompts, completions, ids)  # of all processes
        weighted = (rewards.cpu() * self.reward_weights.cpu())[:, self._stand_ins :]
        self._outcomes = [None if row.isnan().all() else row.nansum().item() for row in weighted]
        return rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        output = super()._generate_and_score_completions(inputs)
        # A group may be split between processes.
        pairs = gather_object(list(zip(self._rewarded, output["advantages"].tolist(), strict=True)))
        size = self.num_generations if self.model.training else self.num_generations_eval
        rows = []
        for start in range(0, len(pairs), size):
            group, theirs = zip(*pairs[start : start + size], strict=True)
            outcomes = self._outcomes[start : start + size]
            weight = self.outcome_weight if any(one is not None for one in outcomes) else 0.0
            rows += token_advantages(
                group, outcomes, outcome_weight=weight, outcome_advantages=theirs, to_go=self.to_go
            )
        first, width = self.accelerator.process_index * len(inputs), output["completion_ids"].shape[1]
        padded = [row + [0.0] * (width - len(row)) for row in rows[first : first + len(inputs)]]
        return output | {"advantages": torch.tensor(padded, device=output["advantages"].device)}
