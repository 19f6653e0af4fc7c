"""Shared by the training tests, and importable by the ranks that they start."""

import json

from safetensors.torch import load_file

from prm_train.config import TrainConfig
from prm_train.engine.job import Job
from prm_train.reward_model import prm_training

LIKELIHOOD = {"kind": "likelihood"}


def train(model, traces, out, overwrite=False, **settings):
    config = TrainConfig(**{"lr": 1e-3, "max_steps": 3, "batch_size": 8, "validation": 0, **settings})
    return prm_training(model, config).train(traces, Job("Train", out, overwrite=overwrite))


def train_each(runs):
    for model, traces, out, settings in runs:
        train(model, traces, out, **settings)


def weights(folder):
    return {k: v for path in folder.rglob("*.safetensors") for k, v in load_file(path).items()}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
