"""The memory and time of each job as its file grows, with a tiny model so that the data shows."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import header, row

from prm.io.files import write_lines

JOBS = ("score", "eval", "replay", "train")
SAVE_MODELS = """
import pathlib, sys, torch
from prm.model.checkpoint import Checkpoint
from prm.model.config import ModelSpec
from prm.model.reward_model import RewardModel
from prm_recipes.tiny import tiny_policy
model, tokenizer = tiny_policy(0, layers=1, width=16)
for part in (model, tokenizer):
    part.save_pretrained(f"{sys.argv[1]}/policy")
prm = RewardModel(model, ModelSpec().head)
torch.nn.init.normal_(prm.head.weight)
Checkpoint(prm, tokenizer, ModelSpec()).save(pathlib.Path(sys.argv[1], "prm"))
"""
# What self-play does with --replay. Its ranks get only the path.
REPLAY = """
import random, sys
from prm.io.readers import Reader
from prm_train.selfplay.replay import open_replay
with open_replay(Reader(sys.argv[1]).traces()) as replay:
    assert len(replay.draw(1000, random.Random(0), [])) == 1000
"""


def traces(count: int) -> Iterator[str]:
    """Four for each problem, of which one is right. Large numbers are one token, so the cache stays small."""
    for number in range(count):
        problem, slip = divmod(number, 4)
        steps = [f"{problem} + 1 = {problem + 1}", f"#### {problem + 1 + slip}"]
        yield json.dumps({"prompt": f"{problem} + 1", "completions": steps, "labels": [True, not slip]})


def command(job: str, data: Path, scratch: str) -> list[str]:
    if job == "replay":
        return ["-c", REPLAY, str(data)]
    words = ["-m", "prm_cli", job, f"--data={data}"]
    if job == "train":
        return [
            *words,
            f"--model={scratch}/policy",
            f"--out={data}.prm",
            "--max-steps=200",
            "train.eval_every=200",
        ]
    return [*words, f"--model={scratch}/prm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 2_000_000])
    parser.add_argument("--only", choices=JOBS, nargs="+", default=JOBS)
    args = parser.parse_args()
    header("Job", "Rows", "Peak MiB", "CPU seconds")
    with tempfile.TemporaryDirectory() as scratch:
        # Apart, since a child inherits our peak.
        subprocess.run([sys.executable, "-c", SAVE_MODELS, scratch], check=True, capture_output=True)
        for count in args.rows:
            write_lines(data := Path(scratch, f"{count}.jsonl"), traces(count))
            for job in args.only:
                process = subprocess.Popen(
                    [sys.executable, *command(job, data, scratch)], stdout=subprocess.DEVNULL
                )
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    sys.exit(f"{job} failed.")
                row(
                    job,
                    f"{count:,}",
                    f"{usage.ru_maxrss / 1024:.0f}",
                    f"{usage.ru_utime + usage.ru_stime:.0f}",
                )


if __name__ == "__main__":
    main()
