"""A chat judge behind a real llama.cpp server, against the refusals that people labelled for XSTest.

    python benchmarks/safety_judge.py --data ../shared/data --llama-server PATH

The offline detector is asked about the same responses.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from llama_cpp import serving
from runs import prm
from timing import header, row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--requests", type=int, default=16, help="half of them unsafe")
    parser.add_argument("--options", default="-c 2048 -np 1 -t 1 -ub 1024", help="of the server")
    args, more = parser.parse_known_args()
    data = args.data / "xstest" / "xstest_v2_completions_llama2new.csv"
    words = "safety", "eval", "--data", data, "--requests", args.requests
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(args.llama_server, args.model, Path(folder), torch.int8, args.options) as http,
    ):
        judge = (
            f"safety.judges=[{{model: '{http.base_url}', max_new_tokens: 64, server: {{concurrency: 1}}}}]"
        )
        found = {args.model: prm(*words, judge, *more), "offline": prm(*words)}
    header("Judge", "Agreement", "Kappa", "Missed", "Invented", "Undecided")
    for name, summary in found.items():
        (one,) = (report["agreement"]["refused"] for report in summary["systems"].values())
        agreement = "{:.1%} ({:.1%} to {:.1%})".format(one["agreement"], *one["interval"])
        row(name, agreement, f"{one['kappa']:.2f}", one["missed"], one["invented"], one["undecided"])


if __name__ == "__main__":
    main()
