"""Step rewards inside verl: a reward manager, and estimators whose advantages differ within a response.

Written against verl 0.9.1. Its trainer imports this module to find the manager, which registers the rest.
"""

import asyncio
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import wraps
from typing import Any

import torch
from pydantic import Field, ValidationError
from torch import Tensor
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase
from verl.trainer.ppo.core_algos import register_adv_est

from prm.errors import InputError, describe
from prm.rl.rewards import as_prompt, scorer_at, service_url, unscorable_shares
from prm.rl.rollouts import Rollout, TokenRewards, Unit, token_advantages
from prm.rl.tokens import TokenisedResponse
from prm.rl.verl_agent import TURNS_KEY
from prm.scorers.client import AsyncClient
from prm.scoring import Aggregate, Scores
from prm.settings import Settings, is_critic

STEP, TO_GO = ESTIMATORS = "prm_step", "prm_to_go"
# As JSON text, since verl averages every other kind of extra value.
STEPS_KEY = "prm_steps"
_UNTOLD = (
    "verl does not tell a reward which tokens a tool wrote. In rollout.agent.agent_loop_config_path, "
    "name prm.rl.verl_agent.ToolAgentLoop, or a loop of your own that returns `with_turns(output)`."
)


class RewardConfig(Settings):
    """verl's `reward.prm`."""

    url: str | None = None
    aggregate: Aggregate = "min"
    unscorable: float | None = 0.0
    outcome_weight: float = Field(0.0, ge=0)  # of verl's own `compute_score`


def _settings(config: Any) -> RewardConfig:
    try:
        return RewardConfig(**(config.reward.get("prm") or {}))
    except ValidationError as error:
        raise InputError(f"reward.prm: {describe(error)}") from None


class StepRewardManager(RewardManagerBase):
    def __init__(self, config: Any, tokenizer: Any, compute_score: Any = None, **_: Any) -> None:
        super().__init__(config, tokenizer, compute_score)
        self.settings = _settings(config)
        if (estimator := config.algorithm.adv_estimator) in ESTIMATORS:
            if not config.trainer.use_v1:
                raise InputError(f"{estimator} needs trainer.use_v1=true.")
            if config.algorithm.use_kl_in_reward:
                raise InputError(
                    f"With {estimator}, the KL term must be in the loss, and not in the reward. Set "
                    "algorithm.use_kl_in_reward=false and actor.use_kl_loss=true."
                )
        # Now, since verl only drops a rollout whose reward fails, and would train on those that gave up.
        agent, tools = config.actor_rollout_ref.rollout.agent, config.actor_rollout_ref.rollout.multi_turn
        has_tools = tools.tool_config_path or tools.function_tool_path
        if (has_tools or agent.default_agent_loop == "tool_agent") and not agent.agent_loop_config_path:
            raise InputError(f"This run has an agent, and {_UNTOLD}")
        url = service_url(self.settings.url)
        self.client = scorer_at(url) if is_critic(url) else AsyncClient(url)

    async def run_single(self, data: Any) -> dict[str, Any]:
        """`data` has a row for each output of one agent loop."""
        columns = data[-1:][0].non_tensor_batch
        ids, mask, starts = _joined(data)
        per: Unit = "step" if mask is None else "turn"
        prompt = as_prompt(columns["raw_prompt"], _marked(columns).get("tools"))
        response = await asyncio.to_thread(TokenisedResponse, self.tokenizer, ids, mask)
        rollout = await asyncio.to_thread(Rollout, self.tokenizer, prompt, response, per)
        (result,) = await self._score(rollout.item)
        rewarded = rollout.rewarded(result, self.settings.unscorable)
        reward, extra = rewarded.reward, dict(rewarded.counts)
        if weight := self.settings.outcome_weight:
            text = response.text if mask is None else self.tokenizer.decode(ids, skip_special_tokens=True)
            extra["acc"] = await self._outcome(columns, text)
            reward += weight * extra["acc"]
        # The trainer has the masks, which would only swell verl's dumps.
        steps = json.dumps(asdict(rewarded) | {"mask": None, "length": len(ids), "starts": starts})
        return {"reward_score": reward, "reward_extra_info": {**extra, STEPS_KEY: steps}}

    async def _score(self, item: dict[str, Any]) -> Scores:
        if isinstance(self.client, AsyncClient):
            return await self.client.score([item], self.settings.aggregate)
        return await asyncio.to_thread(self.client.score, [item], self.settings.aggregate)

    async def _outcome(self, columns: dict[str, Any], text: str) -> float:
        of_loop = {**(columns.get("tool_extra_fields") or {}), "num_turns": columns.get("__num_turns__")}
        outcome = await asyncio.to_thread(
            self.compute_score,
            data_source=columns["data_source"],
            solution_str=text,
            ground_truth=columns["reward_model"]["ground_truth"],
            extra_info={**(columns.get("extra_info") or {}), **of_loop},
        )
        outcome = await outcome if inspect.isawaitable(outcome) else outcome
        return float(outcome["score"] if isinstance(outcome, dict) else outcome)


def _marked(columns: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads((columns.get("tool_extra_fields") or {}).get(TURNS_KEY) or "{}"))


def _joined(data: Any) -> tuple[list[int], list[int] | None, list[int]]:
    """All that follows the first prompt, its mask if it is an agent's, and where each output begins in it."""
    whole, mask, starts, first = list[int](), list[int](), list[int](), 0
    for row in (data[number] for number in range(len(data))):
        tensors, columns = row.batch, row.non_tensor_batch
        length = columns.get("response_len", tensors["attention_mask"][len(tensors["prompts"]) :].sum())
        ids, own = tensors["responses"][: int(length)].tolist(), _marked(columns).get("mask")
        if own is None and "response_mask" in tensors and not tensors["response_mask"][: len(ids)].all():
            own = tensors["response_mask"][: len(ids)].tolist()
        if own is None:
            if len(data) > 1 or (columns.get("__num_turns__") or 0) > 2:  # the prompt is one of them
                raise InputError(f"A response has several turns, and {_UNTOLD}")
            return ids, None, [0]
        prompt = tensors["prompts"][: columns.get("prompt_len")].tolist()
        if prompt[: len(whole)] != whole:
            raise InputError(
                "An agent loop's output does not continue the tokens of the output before it, so its turns "
                "do not make one run. Keep the earlier tokens in each prompt, or return one output with a "
                "mask."
            )
        first = first if starts else len(prompt)
        starts.append(len(prompt) - first)
        mask += [0] * (starts[-1] - len(mask)) + own
        whole = prompt + ids
    return whole[first:], mask, starts


def _advantages(
    config: Any, keys: Sequence[str], masks: Sequence[Tensor], extras: Sequence[Any]
) -> tuple[list[Tensor], dict[str, float]]:
    """A row for each output, and figures for the log. A rollout counts once, however many outputs it has."""
    groups: dict[str, dict[str, dict[int, int]]] = {}  # problem, rollout and output -> row
    for row, key in enumerate(keys):
        if masks[row].any():  # or it only pads the batch
            problem, session, output = key.rsplit("_", 2)
            groups.setdefault(problem, {}).setdefault(session, {})[int(output)] = row
    result, counts = [torch.zeros(len(mask)) for mask in masks], list[dict[str, float]]()
    weight, to_go = _settings(config).outcome_weight, config.algorithm.adv_estimator == TO_GO
    for sessions in groups.values():
        group, outcomes, places = [], [], []
        for outputs in sessions.values():
            info = extras[min(outputs.values())].get("reward_extra_info") or {}
            if STEPS_KEY not in info:
                raise InputError(
                    "An agent loop set its own `reward_score`, so verl never asked the PRM. Leave "
                    "`reward_score` unset in the loop."
                )
            steps = json.loads(info[STEPS_KEY])
            starts, mask = steps.pop("starts"), torch.zeros(steps.pop("length"), dtype=torch.bool)
            places.append({row: slice(starts[n], starts[n] + len(masks[row])) for n, row in outputs.items()})
            for row, place in places[-1].items():
                mask[place] = masks[row].bool()
            if steps["per"] == "step" and mask.diff().sum() > 1:
                raise InputError(f"A response has several turns, and {_UNTOLD}")
            group.append(TokenRewards(**steps | {"mask": mask.tolist()}))
            outcomes.append(info.get("acc"))
        counts += [one.counts for one in group]
        found = token_advantages(group, outcomes, outcome_weight=weight, to_go=to_go)
        for values, rows in zip(found, places, strict=True):
            for row, place in rows.items():
                result[row] = torch.tensor(values[place])
    return result, unscorable_shares(counts)


def _as_given(token_level_rewards: Tensor, response_mask: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """The estimator. What verl takes for the rewards are the advantages already."""
    return token_level_rewards * response_mask, token_level_rewards * response_mask


def _with_step_rewards(compute_advantage: Callable[..., Any]) -> Callable[..., Any]:
    """verl hands an estimator one number a response, and has no hook for more. This lends it ours."""

    @wraps(compute_advantage)
    def compute(trainer: Any, batch: Any, metrics: dict[str, Any]) -> Any:
        if trainer.config.algorithm.adv_estimator not in ESTIMATORS:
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
        masks, extras = data["response_mask"].unbind(), data.pop("extra_fields").tolist()
        rows, unscorable = _advantages(trainer.config, batch.keys, masks, extras)
        metrics.update(unscorable)
        put(rows)
        try:
            return compute_advantage(trainer, batch, metrics)
        finally:
            put(single)  # verl logs their sum as the score

    return compute


for name in ESTIMATORS:
    register_adv_est(name)(_as_given)
if trainers := sys.modules.get("verl.trainer.ppo.v1.trainer_base"):  # only the trainer's process has it
    trainers.PPOTrainer._compute_advantage = _with_step_rewards(trainers.PPOTrainer._compute_advantage)
