"""TRL's PRM trainer, in a process of its own. It reads token ids and labels, and prints its seconds."""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForTokenClassification, AutoTokenizer, TrainerCallback
from trl.experimental.prm import PRMConfig, PRMTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_, **__) -> None:
        self.ends.append(time.perf_counter())


def train(name: str, rows: list[dict], out: str) -> dict:
    model = AutoModelForTokenClassification.from_pretrained(name, num_labels=2, dtype=torch.float32)
    config = PRMConfig(
        output_dir=out,
        per_device_train_batch_size=8,
        num_train_epochs=1,
        train_sampling_strategy="sequential",  # the very batches that ours gets
        bf16=False,
        gradient_checkpointing=False,
        max_length=None,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = Clock()
    data, tokenizer = Dataset.from_list(rows), AutoTokenizer.from_pretrained(name)
    PRMTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[clock]).train()
    weights = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    # The first update only warms up.
    return {"seconds": clock.ends[-1] - clock.ends[0], "weights": weights, "version": trl.__version__}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        result = train(sys.argv[1], json.load(sys.stdin), folder)
    print(json.dumps(result))
