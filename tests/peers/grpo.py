"""TRL's GRPO trainer, rewarded by a running service."""

import json
import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from prm.rl.trl import TRLReward

policy, url, out = sys.argv[1:]
config = GRPOConfig(
    out,
    max_steps=30,
    learning_rate=1e-2,
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=4,
    logging_steps=1,
    bf16=False,
    use_cpu=True,
    gradient_checkpointing=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
reward = TRLReward(url)
trainer = GRPOTrainer(
    policy, reward, config, Dataset.from_list([{"prompt": "1 + 1\n"}, {"prompt": "2 + 1\n"}])
)
trainer.train()
log = [row for row in trainer.state.log_history if "reward" in row]
print(json.dumps({"log": log, "empty": reward.counts["prm_empty"]}))
