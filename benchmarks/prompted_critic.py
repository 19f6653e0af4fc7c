"""SmolLM2 as a prompted critic on a real llama.cpp server: how many of its replies hold a verdict."""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch
from llama_cpp import serving
from timing import header, row

from prm import Critic, Scored
from prm.io.readers import Reader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="the llama-server program")
    parser.add_argument("--data", required=True, help="labelled traces, such as ProcessBench's gsm8k.json")
    parser.add_argument("--traces", type=int, default=20)
    parser.add_argument("--sizes", nargs="+", default=["135M"], help="of SmolLM2")
    args = parser.parse_args()
    traces = random.Random(0).sample(list(Reader(args.data).traces()), args.traces)
    header("Critic", "Replies", "Read", "Read and right", "Ended with no verdict", "Cut off")
    for size in args.sizes:
        model, counts = f"HuggingFaceTB/SmolLM2-{size}-Instruct", Counter()
        with (
            tempfile.TemporaryDirectory() as folder,
            serving(args.server, model, Path(folder), torch.float32, "-c 8192 -np 4 -t 1") as http,
            Critic(str(http.base_url), votes=1, max_new_tokens=256, server={"concurrency": 4}) as critic,
        ):
            for trace, result in zip(traces, critic.score(traces), strict=True):
                if isinstance(result, Scored):
                    counts.update(read=1, right=int(result.first_error == trace.first_error))
                else:
                    counts["cut off" if "ran out of tokens" in result.error.message else "ended"] += 1
        figures = len(traces), *(counts[name] for name in ("read", "right", "ended", "cut off"))
        row(f"SmolLM2-{size}-Instruct", *map(str, figures))


if __name__ == "__main__":
    main()
