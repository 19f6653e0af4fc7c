"""Step rewards inside verl: a reward manager, and an estimator whose advantages differ within a response.

Written against verl 0.9.1. Its trainer imports this module to find the manager, which registers the rest.
"""

import asyncio
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from pydantic import Field, ValidationError
from torch import Tensor
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase
from verl.trainer.ppo.core_algos import register_adv_est

from prm.errors import InputError, describe
from prm.rl import advantages
from prm.rl.rewards import as_prompt, require_one_turn, reward_of, scorer_at, service_url
from prm.rl.tokens import TokenisedResponse
from prm.scorers.client import AsyncClient
from prm.scoring import Aggregate, Scored, Scores
from prm.settings import Settings, is_critic

ESTIMATOR = "prm_to_go"
# As JSON text, since verl averages every other kind of extra value.
STEPS_KEY = "prm_steps"
# The estimator finds steps by their rewards, so none is exactly 0.
_LEAST = 1e-9
_UNSCORABLE_AT_MOST = -1.0


class RewardConfig(Settings):
    """verl's `reward.prm`."""

    url: str | None = None
    aggregate: Aggregate = "min"
    unscorable: float | None = 0.0
    outcome_weight: float = Field(0.0, ge=0)  # of verl's own `compute_score`, added at the last step


class StepRewardManager(RewardManagerBase):
    def __init__(self, config: Any, tokenizer: Any, compute_score: Any = None, **_: Any) -> None:
        super().__init__(config, tokenizer, compute_score)
        try:
            self.settings = RewardConfig(**(config.reward.get("prm") or {}))
        except ValidationError as error:
            raise InputError(f"reward.prm: {describe(error)}") from None
        if config.algorithm.adv_estimator == ESTIMATOR:
            if not config.trainer.use_v1:
                raise InputError(f"{ESTIMATOR} needs trainer.use_v1=true.")
            if config.algorithm.use_kl_in_reward:
                raise InputError(f"With {ESTIMATOR}, put the KL term in the loss: actor.use_kl_loss=true.")
        url = service_url(self.settings.url)
        self.client = scorer_at(url) if is_critic(url) else AsyncClient(url)

    async def run_single(self, data: Any) -> dict[str, Any]:
        row = data[-1:][0]
        ids = row.batch["responses"]
        ids = ids[: int(row.batch["attention_mask"][len(row.batch["prompts"]) :].sum())].tolist()
        mask = row.batch["response_mask"][: len(ids)].tolist() if "response_mask" in row.batch else None
        if mask is None:
            require_one_turn(row.non_tensor_batch.get("__num_turns__"))
        response = await asyncio.to_thread(TokenisedResponse, self.tokenizer, ids, mask)
        item = {
            "prompt": as_prompt(row.non_tensor_batch["raw_prompt"]),
            "response": response.text,
            "finished": True,
        }
        (result,) = await self._score(item)
        reward, extra = reward_of(result, self.settings.unscorable)
        steps = []
        if isinstance(result, Scored):
            rewards = response.rewards(result)
            steps = [[end, rewards[end]] for end in sorted(set(response.step_ends(result)))]
        if weight := self.settings.outcome_weight:
            extra["acc"] = await self._outcome(row.non_tensor_batch, response.text)
            reward += weight * extra["acc"]
            # The verdict is part of every return, so until the last step it is taken to be right.
            lowest = min((score for _, score in steps), default=0.0)
            steps = [[end, score + weight] for end, score in steps[:-1]] + [
                [end, lowest + weight * extra["acc"]] for end, _ in steps[-1:]
            ]
        return {"reward_score": reward, "reward_extra_info": {**extra, STEPS_KEY: json.dumps(steps)}}

    async def _score(self, item: dict[str, Any]) -> Scores:
        if isinstance(self.client, AsyncClient):
            return await self.client.score([item], self.settings.aggregate)
        return await asyncio.to_thread(self.client.score, [item], self.settings.aggregate)

    async def _outcome(self, columns: dict[str, Any], text: str) -> float:
        outcome = await asyncio.to_thread(
            self.compute_score,
            data_source=columns["data_source"],
            solution_str=text,
            ground_truth=columns["reward_model"]["ground_truth"],
            extra_info=columns.get("extra_info", {}),
        )
        outcome = await outcome if inspect.isawaitable(outcome) else outcome
        return float(outcome["score"] if isinstance(outcome, dict) else outcome)


def step_advantages(
    token_level_rewards: Tensor, response_mask: Tensor, index: Sequence[Any], **_: Any
) -> tuple[Tensor, Tensor]:
    """[responses, tokens] -> the same, twice. Each token gets the `to_go` of its step.

    A response without steps could not be scored. It gets less than any other, so that it never pays.
    """
    groups: dict[Any, list[int]] = {}
    for row, key in enumerate(index):
        groups.setdefault(key, []).append(row)
    result = torch.zeros_like(token_level_rewards)
    tokens = torch.arange(result.shape[1], device=result.device)
    for rows in groups.values():
        scored = {row: ends for row in rows if len(ends := token_level_rewards[row].nonzero()[:, 0])}
        if not scored:
            continue
        scores = [token_level_rewards[row, ends].tolist() for row, ends in scored.items()]
        to_go = advantages.to_go(advantages.Group(scores))
        result[rows] = min(_UNSCORABLE_AT_MOST, *map(min, to_go))
        for (row, ends), values in zip(scored.items(), to_go, strict=True):
            # The end token belongs to the last step, or stopping would never be learned.
            result[row] = result.new_tensor(values)[torch.searchsorted(ends, tokens).clamp(max=len(ends) - 1)]
    return result * response_mask, result * response_mask


def _with_step_rewards(compute_advantage: Callable[..., Any]) -> Callable[..., Any]:
    """verl hands an estimator one number a response, and has no hook for more. This lends it the steps'."""

    @wraps(compute_advantage)
    def compute(trainer: Any, batch: Any, metrics: dict[str, Any]) -> Any:
        if trainer.config.algorithm.adv_estimator != ESTIMATOR:
            return compute_advantage(trainer, batch, metrics)
        import transfer_queue
        from tensordict import TensorDict

        where = {"keys": batch.keys, "partition_id": batch.partition_id}

        def put(rows: Sequence[Tensor]) -> None:
            fields = {"rm_scores": torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)}
            transfer_queue.kv_batch_put(**where, fields=TensorDict(fields, batch_size=len(rows)))

        data = transfer_queue.kv_batch_get(
            **where, select_fields=["rm_scores", "response_mask", "extra_fields"]
        )
        single = [row.clone() for row in data["rm_scores"].unbind()]
        put(list(map(_spread, single, data["response_mask"].unbind(), data.pop("extra_fields").tolist())))
        try:
            return compute_advantage(trainer, batch, metrics)
        finally:
            put(single)  # verl logs their sum as the score

    return compute


def _spread(scores: Tensor, mask: Tensor, extra: Any) -> Tensor:
    spread = torch.zeros_like(scores)
    if mask.any():
        steps = json.loads(extra["reward_extra_info"][STEPS_KEY])
        # In an agent's run of several outputs, all carry the rewards of the last.
        for position, reward in steps:
            spread[min(position, len(spread) - 1)] = reward or _LEAST
    return spread


register_adv_est(ESTIMATOR)(step_advantages)
if trainers := sys.modules.get("verl.trainer.ppo.v1.trainer_base"):  # only the trainer's process has it
    trainers.PPOTrainer._compute_advantage = _with_step_rewards(trainers.PPOTrainer._compute_advantage)
