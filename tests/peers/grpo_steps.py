"""TRL's GRPO trainer with an advantage for each step or turn. It writes the batches that its loss got."""

import json
import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig

from prm import InputError, Scorer
from prm.rl.trl_steps import StepGRPOTrainer
from tests import shop

policy, prm, out, *cases = sys.argv[1:]
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
if ranks > 1:  # through a file, so that nothing listens beyond loopback
    torch.distributed.init_process_group("gloo", f"file://{out}/store", rank=rank, world_size=ranks)
scorer, tokenizer = Scorer.load(prm, precision="fp32"), AutoTokenizer.from_pretrained(policy)


class Recording(StepGRPOTrainer):
    def compute_loss(self, model, inputs, **more):
        lengths = inputs["completion_mask"].sum(1).tolist()
        rows = zip(inputs["completion_ids"].tolist(), inputs["advantages"].tolist(), lengths, strict=True)
        self.batches.append([{"ids": ids[:n], "advantages": values[:n]} for ids, values, n in rows])
        return super().compute_loss(model, inputs, **more)


def train(steps, prompt=shop.PROMPT, config=None, **options):
    settings = {
        "max_steps": steps,
        "optim": "sgd",  # Adam makes so small a model lurch
        "learning_rate": 0.05,
        "per_device_train_batch_size": 12 // ranks,
        "num_generations": 12,
        "per_device_eval_batch_size": 6 // ranks,
        "num_generations_eval": 6,
        "max_completion_length": 64,
        "max_tool_calling_iterations": 3,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = Dataset.from_list([{"prompt": prompt}])
    arguments = GRPOConfig(out, **settings | (config or {}))
    trainer = Recording(policy, args=arguments, train_dataset=data, scorer=scorer, **options)
    trainer.batches = []
    trainer.train()
    trainer.evaluate(data)
    return {"batches": trainer.batches, "log": trainer.state.log_history}


def replayed(prompts, trainer):
    """In training, the second of two processes has only rollouts that answer at once."""
    runs = [shop.RUNS[n] if n < 6 else () for n in range(rank * len(prompts), (rank + 1) * len(prompts))]
    ids, masks = zip(*(shop.sampled(tokenizer, shop.run(*names)) for names in runs), strict=True)
    asked = tokenizer.apply_chat_template(shop.PROMPT, shop.TOOLS, add_generation_prompt=True)["input_ids"]
    return {
        "prompt_ids": [asked] * len(runs),
        "completion_ids": list(ids),
        "logprobs": None,
        "env_mask": list(masks),
        "tools": [shop.TOOLS] * len(runs),
    }


def refunded(completion_ids, **_):
    return [float(shop.RESULTS["refund"] in tokenizer.decode(ids)) for ids in completion_ids]


def refused():
    try:
        train(1, config={"importance_sampling_level": "sequence"})
    except InputError as error:
        return str(error)


CASES = {
    "tools": lambda: train(20, tools=shop.FUNCTIONS),
    "plain": lambda: train(20, "Steps:\n", {"max_completion_length": 8}),
    "environment": lambda: train(
        1, [{"role": "user", "content": "Refund"}], to_go=False, environment_factory=shop.Shop
    ),
    "rollout": lambda: train(1, reward_funcs=refunded, rollout_func=replayed),
    "refused": refused,
}
Path(out, f"{rank}.json").write_text(json.dumps({name: CASES[name]() for name in cases}))
if ranks > 1:
    torch.distributed.destroy_process_group()
