"""Trains a PRM with TRL's own trainer, for each of two separators."""

import json
import sys
from pathlib import Path

import trl
from datasets import Dataset
from transformers import AutoModelForTokenClassification, AutoTokenizer
from trl.experimental.prm import PRMConfig, PRMTrainer

assert trl.__version__ == "1.13.0"
base, out, row = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
tokenizer = AutoTokenizer.from_pretrained(base)
for name, separator in (("default", "\n"), ("blank-line", "\n\n")):
    model = AutoModelForTokenClassification.from_pretrained(base, num_labels=2)
    config = PRMConfig(
        f"{out}/{name}",
        max_steps=30,
        learning_rate=3e-3,
        step_separator=separator,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        gradient_checkpointing=False,
    )
    trainer = PRMTrainer(model, config, train_dataset=Dataset.from_list([row]), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    Path(f"{out}/{name}.json").write_text(json.dumps(trainer.train_dataset[0]))
