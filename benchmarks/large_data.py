"""The memory and time of `prm train` as its data grows, with a tiny model so that the data shows."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import header, row

from prm.data import arithmetic
from prm.data.files import write_lines

SAVE_MODEL = (
    "import sys, prm.model.tiny as t; [part.save_pretrained(sys.argv[1]) for part in t.tiny_policy(0)]"
)


def traces(count: int) -> Iterator[str]:
    """Four for each problem: the right solution, and three that go wrong at different steps."""
    for problem in arithmetic.generate(count // 4, seed=0):
        steps = arithmetic.solve(problem.prompt)
        yield json.dumps({"prompt": problem.prompt, "completions": steps, "labels": [True] * len(steps)})
        for error in range(1, 4):
            labels = [True] * error + [False]
            yield json.dumps(
                {"prompt": problem.prompt, "completions": [*steps[:error], "0"], "labels": labels}
            )


def main() -> None:
    header("Traces", "File, MiB", "Peak MiB", "Seconds")
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "traces.jsonl")
        # Apart, since a child inherits our peak.
        subprocess.run([sys.executable, "-c", SAVE_MODEL, model], check=True, capture_output=True)
        for count in (10_000, 1_000_000):
            write_lines(data, traces(count))
            command = [
                sys.executable,
                "-m",
                "prm_cli",
                "train",
                "--json",
                "--max-steps=200",
                "train.eval_every=200",
            ]
            command += [f"--data={data}", f"--model={model}", f"--out={scratch}/{count}"]
            start = time.monotonic()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                summary = json.load(process.stdout)
                peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
            size, seconds = data.stat().st_size / 2**20, time.monotonic() - start
            row(f"{summary['traces']:,}", f"{size:.0f}", f"{peak:.0f}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
