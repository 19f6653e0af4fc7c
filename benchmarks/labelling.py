"""What each labelling strategy costs and finds on the quickstart's problems, and memory as a run grows.

Give it finished quickstart folders: it labels with their policies.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from timing import header, row

import prm
from prm import Trace
from prm.io.files import write_records
from prm.io.readers import Reader
from prm.tasks import arithmetic

WAYS = {
    "Every step": ["label.stop_at_error=false"],
    "Every step, up to the first error": [],
    "Bisection": ["--strategy=bisect"],
    "Bisection, `doubt=0`": ["--strategy=bisect", "label.doubt=0"],
}


def label(run: Path, count: int, overrides: list[str]) -> dict:
    """The command's summary, with its peak memory and how often it found the true first error."""
    with tempfile.TemporaryDirectory() as folder:
        problems, out = Path(folder, "problems.jsonl"), Path(folder, "labels.jsonl")
        write_records(problems, arithmetic.generate(count, seed=1000))
        command = [sys.executable, "-m", "prm_cli", "label", "--config=quickstart", "--json", f"--out={out}"]
        command += [f"--problems={problems}", f"--policy={run / 'policy'}", "label.problems=null", *overrides]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            summary = json.load(process.stdout)
            peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
        traces = list(Reader(out).traces())
    pairs = [(t.first_error, arithmetic.first_error(t.prompt, t.steps)) for t in traces]
    return summary | {
        "peak": peak,
        "labelled": traces,
        "all": fmean(found == true for found, true in pairs),
        "flawed": fmean(found == true for found, true in pairs if true is not None),
    }


def strategies(runs: list[Path], count: int) -> None:
    header("Strategy", "Traces", "Tokens", "Times fewer", "Right first error, %", "Of flawed traces, %")
    baseline = []
    for name, overrides in WAYS.items():
        results = [label(run, count, ["label.rollouts=8", *overrides]) for run in runs]
        baseline = baseline or results
        ratios = [
            a["generated_tokens"] / b["generated_tokens"] for a, b in zip(baseline, results, strict=True)
        ]
        row(
            name,
            *(f"{fmean(result[key] for result in results):,.0f}" for key in ("traces", "generated_tokens")),
            ", ".join(f"{ratio:.2f}" for ratio in ratios),
            *(", ".join(f"{100 * result[key]:.1f}" for result in results) for key in ("all", "flawed")),
        )


def tree_search(runs: list[Path], count: int) -> None:
    """Both label the same samples. What tree search adds to those is then given to bisection."""

    def right(traces: list[Trace]) -> str:
        hits = [one.first_error == arithmetic.first_error(one.prompt, one.steps) for one in traces]
        return f"{100 * fmean(hits):.1f}"

    columns = []
    for run in runs:
        tree, bisection = (
            label(run, count, ["label.rollouts=8", f"--strategy={name}"]) for name in ("tree", "bisect")
        )
        sampled = {(one.prompt, one.text) for one in bisection["labelled"]}
        samples = [one for one in tree["labelled"] if (one.prompt, one.text) in sampled]
        added = [one for one in tree["labelled"] if (one.prompt, one.text) not in sampled]
        given = [{"prompt": one.prompt, "steps": one.steps, "answer": one.answer} for one in added]
        again = prm.label(traces=given, policy=run / "policy", strategy="bisect", max_new_tokens=48).traces
        columns.append(
            {
                "The samples": f"{right(samples)}, {right(bisection['labelled'])} of {len(samples):,}",
                "The traces that tree search adds": f"{right(added)}, {right(again)} of {len(added)}",
                "All of tree search's traces": right(tree["labelled"]),
                "Tokens, as a ratio": f"{tree['generated_tokens'] / bisection['generated_tokens']:.2f}",
            }
        )
    header("Right first error in %: tree search, bisection", *(run.name for run in runs))
    for name in columns[0]:
        row(name, *(column[name] for column in columns))


def memory(run: Path) -> None:
    header("Problems", "Traces", "Peak MiB")
    for count in (10_000, 100_000):
        result = label(run, count, ["--strategy=bisect", "label.samples=1", "label.rollouts=1"])
        row(f"{count:,}", f"{result['traces']:,}", f"{result['peak']:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--only", choices=("strategies", "tree", "memory"))
    args = parser.parse_args()
    if args.only in (None, "strategies"):
        strategies(args.runs, args.problems)
    if args.only in (None, "tree"):
        tree_search(args.runs, args.problems)
    if args.only in (None, "memory"):
        memory(args.runs[0])


if __name__ == "__main__":
    main()
