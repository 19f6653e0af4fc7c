"""The quickstart's figures for several seeds, as Markdown. Run it on an otherwise idle machine.

Each seed is run whole and timed. Further arguments are recipe overrides.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path


def quickstart(out: Path, seed: int, overrides: list[str]) -> dict:
    command = [sys.executable, "-m", "prm_cli", "quickstart", "--json", f"--out={out}", f"--seed={seed}"]
    return json.loads(subprocess.run([*command, *overrides], stdout=subprocess.PIPE, check=True).stdout)


def measure(folder: Path, seed: int, overrides: list[str]) -> dict[str, str]:
    run = folder / f"seed-{seed}"
    start = time.monotonic()
    summary = quickstart(run, seed, overrides)
    seconds = time.monotonic() - start

    best = summary["evaluate"]["best_of_n"]

    def beside(accuracy: float, baseline: str) -> str:
        return f"{100 * accuracy:.1f} ({100 * (accuracy - best[baseline]):+.1f})"

    return {
        "First-error F1": f"{summary['evaluate']['first_error']['f1']:.3f}",
        "One sample": f"{100 * best['one_sample']:.1f}",
        "Greedy": f"{100 * best['greedy']:.1f}",
        "Majority of 8": f"{100 * best['majority']:.1f}",
        "Best of 8 by likelihood": f"{100 * best['likelihood']:.1f}",
        "Best of 8 by PRM (over majority)": beside(best["prm"], "majority"),
        "Oracle of 8": f"{100 * best['oracle']:.1f}",
        "One sample after self-play": beside(summary["selfplay"]["one_sample"], "one_sample"),
        "Seconds, whole command": f"{seconds:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args, overrides = parser.parse_known_args()
    if args.out.exists():
        parser.error(f"{args.out} exists, and finished stages would not be timed. Name another --out.")
    columns = [measure(args.out, seed, overrides) for seed in args.seeds]
    print("| |", " | ".join(f"Seed {seed}" for seed in args.seeds), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} |", " | ".join(column[name] for column in columns), "|")


if __name__ == "__main__":
    main()
