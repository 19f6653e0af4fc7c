"""A verl step from rollouts to advantages, through verl's own config, agent loops, queue and trainer.

Only the model server is played, since verl's need a GPU: it gives the replies that it is told to.
"""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

from prm import InputError
from prm.cluster import local_ray

policy, url, folder, given = sys.argv[1:]
given, folder = json.loads(given), Path(folder)
(folder / "loops.yaml").write_text("- name: tool_agent\n  _target_: prm.rl.verl_agent.ToolAgentLoop\n")
(folder / "tools.py").write_text(
    f"{(Path(__file__).parents[1] / 'shop.py').read_text()}\n"  # verl has its own package named tests
    "from verl.tools.function_tool import function_tool\n"
    "list(map(function_tool, FUNCTIONS))\n"
)
(folder / "verifier.py").write_text(
    "def compute_score(solution_str, ground_truth, **_):\n    return float(ground_truth in solution_str)\n"
)
COMMON = [
    f"actor_rollout_ref.model.path={policy}",
    "actor_rollout_ref.rollout.name=vllm",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]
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
OUTCOME = ["+reward.prm.outcome_weight=2", f"reward.custom_reward_function.path={folder}/verifier.py"]
TOOLS = [
    *STEPS,
    "algorithm.adv_estimator=prm_step",
    f"actor_rollout_ref.model.path={folder}/agent",
    f"actor_rollout_ref.rollout.multi_turn.function_tool_path={folder}/tools.py",
]
AGENT = [*TOOLS, *OUTCOME, f"actor_rollout_ref.rollout.agent.agent_loop_config_path={folder}/loops.yaml"]

with local_ray(num_cpus=4):
    import transfer_queue as tq
    from hydra import compose, initialize_config_module
    from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
    from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
    from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
    from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer
    from verl.workers.rollout.replica import TokenOutput

    def configured(overrides):
        with initialize_config_module("verl.trainer.config", version_base=None):
            return compose("ppo_trainer", [*COMMON, *overrides])

    class Step:
        """verl's workers, in this process."""

        def __init__(self, overrides, uid, prompt, truth="9"):
            self.config, self.replies, self.keys = configured(overrides), [], []
            rewards = RewardLoopWorker(self.config)
            handle = SimpleNamespace(compute_score=SimpleNamespace(remote=rewards.compute_score))
            self.worker = AgentLoopWorkerTQ.__ray_actor_class__(self.config, self, None, [handle])
            self.columns = {
                "uid": uid,
                "global_steps": 0,
                "raw_prompt": [{"role": "user", "content": prompt}],
                "data_source": "toy",
                "reward_model": {"ground_truth": truth},
                "extra_info": {"question": prompt},
            }

        async def generate(self, **_):
            tokenizer = self.worker.tokenizer
            return TokenOutput(token_ids=[*tokenizer.encode(self.replies.pop(0)), tokenizer.eos_token_id])

        async def sample(self, replies, agent="single_turn_agent"):
            self.replies, session = list(replies), len(self.keys)
            trace = {"step": 0, "sample_index": 0, "rollout_n": session, "validate": False}
            await self.worker._run_agent_loop({}, trace, agent_name=agent, session_id=session, **self.columns)
            self.keys.append(f"{self.columns['uid']}_{session}_0")

        async def put(self, outputs):
            """What a loop of the user's returns."""
            session = len(self.keys)
            await self.worker._agent_loop_postprocess(outputs, False, session_id=session, **self.columns)
            self.keys += [f"{self.columns['uid']}_{session}_{number}" for number in range(len(outputs))]

        def stored(self, *fields):
            found = tq.kv_batch_get(keys=self.keys, partition_id="train", select_fields=list(fields))
            return {name: [row.tolist() for row in found[name].unbind()] for name in fields}

        def finish(self):
            batch, metrics = (
                tq.KVBatchMeta(keys=self.keys, tags=[{} for _ in self.keys], partition_id="train"),
                {},
            )
            batch = upsample_batch_to_divisible_size(batch, len(self.keys) + 1, 1)
            self.keys = batch.keys
            PPOTrainer._compute_advantage(SimpleNamespace(config=self.config), batch, metrics)
            return self.stored("advantages", "rm_scores", "response_mask") | {"metrics": metrics}

    def output(prompt, ids, mask, turns=2):
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=ids,
            response_mask=mask,
            num_turns=turns,
            metrics=AgentLoopMetrics(),
        )

    async def refusal(call):
        try:
            await call()
        except InputError as error:
            return str(error)

    async def main():
        from prm.rl.verl_agent import with_turns

        result, plain = {}, Step(STEPS, "plain", given["prompt"])
        for response in given["responses"]:
            await plain.sample([response])
        result["plain"] = plain.finish()
        for name, overrides in (("single", SINGLE), ("with_outcome", STEPS + OUTCOME)):
            await (step := Step(overrides, name, given["prompt"])).sample(given["responses"][:1])
            result[name] = sum(step.stored("rm_scores")["rm_scores"][0])

        agent = Step(AGENT, "agent", given["task"], "sent 12")
        for replies in given["runs"]:
            await agent.sample(replies, "tool_agent")
        tools = [
            one.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for one in agent.worker.tools
        ]
        # The first run once more, as a loop that returns one output for each turn.
        prompt, ids, mask = (
            rows[0] for rows in agent.stored("prompts", "responses", "response_mask").values()
        )
        edges = [at for at in range(len(mask) + 1) if [0, *mask][at] != [*mask, 0][at]]
        turns = [
            (prompt + ids[:a], ids[a:b], mask[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)
        ]
        await agent.put([with_turns(output(*turn), tools) for turn in turns])
        result["refused"] = [
            await refusal(lambda: agent.put([output(prompt, ids, mask, turns=6)])),
            await refusal(lambda: agent.put([output(*turn) for turn in turns])),
            await refusal(lambda: agent.put([with_turns(output(prompt, *turn[1:])) for turn in turns])),
            await refusal(lambda: Step(TOOLS, "unmarked", given["task"])),
        ]
        return result | {"agent": agent.finish(), "tools": tools}

    tq.init(configured([]).transfer_queue)
    result = asyncio.run(main())
    tq.close()
print(json.dumps(result))
