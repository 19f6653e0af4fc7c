"""The reward and advantage part of a verl step, through verl's own config, loaders, queue and trainer."""

import asyncio
import json
import sys
from types import SimpleNamespace

from prm.cluster import local_ray

policy, url, prompt, *responses = sys.argv[1:]
STEPS = [
    "reward.reward_manager.source=importlib",
    "reward.reward_manager.module.path=pkg://prm.rl.verl_steps",
    "reward.reward_manager.name=StepRewardManager",
    f"+reward.prm.url='{url}'",
    "algorithm.adv_estimator=prm_to_go",
]
SINGLE = [
    "reward.custom_reward_function.path=pkg://prm.rl.verl",
    f"+reward.custom_reward_function.reward_kwargs.url='{url}'",
]

with local_ray(num_cpus=4):
    import numpy as np
    import torch
    import transfer_queue as tq
    from hydra import compose, initialize_config_module
    from transformers import AutoTokenizer
    from verl import DataProto
    from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
    from verl.trainer.ppo.reward import load_reward_manager
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer
    from verl.utils.tensordict_utils import list_of_dict_to_tensordict

    tokenizer = AutoTokenizer.from_pretrained(policy)
    prompt_ids = tokenizer.encode(f"{prompt}\n")
    sampled = [[*tokenizer.encode(response), tokenizer.eos_token_id] for response in responses]

    def configured(overrides):
        with initialize_config_module("verl.trainer.config", version_base=None):
            return compose("ppo_trainer", overrides)

    async def reward(overrides, ids, source="openai/gsm8k"):
        tensors = {"prompts": prompt_ids, "responses": ids, "attention_mask": [1] * len(prompt_ids + ids)}
        columns = {
            "raw_prompt": [{"role": "user", "content": prompt}],
            "data_source": source,
            "reward_model": {"ground_truth": "9"},
            "extra_info": {"question": prompt},
        }
        data = DataProto.from_dict(
            {key: torch.tensor([value]) for key, value in tensors.items()},
            {key: np.array([value]) for key, value in columns.items()},
        )
        manager = load_reward_manager(configured(overrides), tokenizer, reward_router_address=None)
        if source == "right":
            manager.compute_score = lambda **row: float(row["solution_str"].endswith(row["ground_truth"]))
        return await manager.run_single(data)

    def row(ids, rewarded, mask=1):
        output = AgentLoopOutput(
            prompt_ids=prompt_ids,
            response_ids=ids,
            response_mask=[mask] * len(ids),
            reward_score=rewarded["reward_score"],
            extra_fields={"reward_extra_info": rewarded["reward_extra_info"]},
            metrics=AgentLoopMetrics(),
        )
        return output.as_dict() | {"uid": "problem"}

    rewarded = [asyncio.run(reward(STEPS, ids)) for ids in sampled]
    rows = [*map(row, sampled, rewarded), row([1], rewarded[0] | {"reward_score": 0.0}, mask=0)]
    config = configured([*STEPS, "transfer_queue.backend.SimpleStorage.num_data_storage_units=1"])
    tq.init(config.transfer_queue)
    keys = [f"problem_{number}_0" for number in range(len(rows))]
    batch = tq.kv_batch_put(keys=keys, partition_id="train", fields=list_of_dict_to_tensordict(rows))
    PPOTrainer._compute_advantage(SimpleNamespace(config=config), batch, {})
    stored = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=["advantages", "rm_scores"])
    result = {
        "advantages": [values.tolist() for values in stored["advantages"].unbind()],
        "scores": [values.sum().item() for values in stored["rm_scores"].unbind()],
        "single": asyncio.run(reward(SINGLE, sampled[0]))["reward_score"],
        "with_outcome": asyncio.run(reward([*STEPS, "+reward.prm.outcome_weight=2"], sampled[0], "right"))[
            "reward_score"
        ],
    }
    tq.close()
print(json.dumps(result))
