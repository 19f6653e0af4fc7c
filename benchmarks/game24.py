"""The Game of 24 for several seeds, as Markdown. Further arguments are recipe overrides."""

import argparse
from pathlib import Path

from runs import by_seed, paying, prm

WAYS = {
    "one_sample": "One sample",
    "greedy": "Greedy",
    "majority": "Majority of 100",
    "likelihood": "Best of 100 by likelihood",
    "prm": "Best of 100 by the PRM",
    "beam": "Beam of 100",
    "oracle": "Oracle of 100",
}


def measure(puzzles: Path, run: Path, seed: int, overrides: list[str]) -> dict[str, str]:
    recipe = "--config=game24", f"--seed={seed}"
    summary = prm("run", *recipe, "--problems", puzzles, "--out", run, *overrides)
    found = prm("search", *recipe, "--problems", puzzles, "--policy", run / "policy", "--model", run / "prm")
    before, after = summary["evaluate"], summary["selfplay"]
    return {
        "`prm search`": f"{100 * found['accuracy']:.0f}",
        **{
            name: ", ".join(f"{100 * part['best_of_n'][way]:.0f}" for part in (before, after))
            for way, name in WAYS.items()
        },
        "One sample after correct samples alone": f"{100 * after['baseline']['one_sample']:.0f}",
        "Tricks that pay": paying(before),
        "Tokens for a puzzle in `prm search`": f"{found['generated_tokens'] / found['problems']:,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-game24"))
    args, overrides = parser.parse_known_args()
    puzzles = args.data / "game24" / "24.csv"
    by_seed(args.seeds, [measure(puzzles, args.out / f"seed-{n}", n, overrides) for n in args.seeds])


if __name__ == "__main__":
    main()
