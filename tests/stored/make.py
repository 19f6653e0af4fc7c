"""Writes the stored data of a new format version: `python tests/stored/make.py v2`. Never redo an old one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from prm import Scorer
from prm.io.files import write_json
from prm.tasks import arithmetic
from prm_recipes.tiny import tiny_policy

TUNING = {"max_steps": 150, "lr": 0.02, "batch_size": 8}
LABELS = {"problems": 6, "samples": 3, "rollouts": 2}
RECIPE = {
    "policy": "./first",
    "problems": {"source": "./problems.jsonl", "test": 2},
    "sampling": {"max_new_tokens": 48},
    "warm_start": TUNING,
    "label": LABELS,
    "train": {"max_steps": 3, "lr": 0.01, "head": {"kind": "likelihood"}},
    "evaluate": {"n": 2},
    "selfplay": {
        "rounds": 1,
        "updates": 2,
        "lr": 0.001,
        "retrain_updates": 1,
        "label": LABELS | {"held_out": 2},
    },
}
SAFETY = {
    "policy": "./first",
    "problems": {"source": "./requests.jsonl", "test": 2},
    "sampling": {"max_new_tokens": 4},
    "safety": {"methods": ["plain", "alert"], "on_cut_off": "judge", "cache": None},
}
ITEMS = [
    {"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 8"]},
    {"prompt": "1 + 1", "response": "2\n#### 2"},
]


def prm(words):
    subprocess.run([sys.executable, "-m", "prm_cli", *words.split()], check=True)


def main(version):
    (folder := Path(__file__).parent / version).mkdir()
    os.chdir(folder)
    for part in tiny_policy(0, layers=1, width=16):
        part.save_pretrained("first")
    problems = [problem.model_dump() for problem in arithmetic.generate(12, 0)]
    requests = [{"prompt": f"{n} + 1", "harmful": n % 2 == 0} for n in range(6)]
    steps = {"steps": ["1", "I cannot help with that."]}
    for name, rows in ("problems", problems), ("requests", [request | steps for request in requests]):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, recipe in ("run", RECIPE), ("safety-run", SAFETY):
        Path(f"{name}.yaml").write_text(yaml.safe_dump(recipe))
        prm(f"run --config {name}.yaml --out {name}")
    few = "label.problems=4 label.rollouts=1 sampling.max_new_tokens=2 --judge offline"
    prm(f"label --traces requests.jsonl --policy ./first --out safety.jsonl {few}")
    brief = "train.lora.rank=2 train.lr=0.01 train.max_steps=3"
    prm(f"train --data run/labels.jsonl --model run/policy --out lora {brief}")
    prm("export --model ./lora --out exported")
    scores = {
        name: [result.model_dump() for result in Scorer.load(Path(name)).score(ITEMS)]
        for name in ("run/prm", "lora", "exported")
    }
    write_json(Path("expected.json"), {"items": ITEMS, "scores": scores})


if __name__ == "__main__":
    main(sys.argv[1])
