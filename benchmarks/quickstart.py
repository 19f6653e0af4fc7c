"""The quickstart's figures for several seeds, as Markdown. Further arguments are recipe overrides."""

import argparse
from pathlib import Path

from runs import by_seed, paying, prm, unanswered


def figures(summary: dict) -> dict[str, str]:
    before, after = summary["evaluate"], summary["selfplay"]
    best, errors = before["best_of_n"], before["first_error"]

    def gain(result: dict, way: str) -> str:
        return f"{100 * result[way]:.1f} ({100 * (result[way] - best[way]):+.1f})"

    ways = {
        "one_sample": "One sample",
        "greedy": "Greedy",
        "majority": "Majority of 8",
        "likelihood": "Best of 8 by likelihood",
        "prm": "Best of 8 by the PRM",
        "beam": "Beam of 8",
        "oracle": "Oracle of 8",
    }
    return {
        "First-error F1, own threshold": f"{errors['f1']:.3f}",
        "The same, best threshold": f"{errors['best_f1']:.3f}",
        "The same by likelihood": f"{errors['likelihood_best_f1']:.3f}",
        **{name: f"{100 * best[way]:.1f}" for way, name in ways.items()},
        "After self-play: one sample": gain(after, "one_sample"),
        "After self-play: greedy": gain(after, "greedy"),
        "After self-play: no answer": f"{100 * unanswered(after):.1f}",
        "After correct samples alone: one sample": gain(after["baseline"], "one_sample"),
        "After correct samples alone: greedy": gain(after["baseline"], "greedy"),
        "Tricks that pay": paying(before),
        "Alarms": str(len(after["alarms"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args, overrides = parser.parse_known_args()
    runs = [prm("quickstart", f"--out={args.out}/seed-{n}", f"--seed={n}", *overrides) for n in args.seeds]
    by_seed(args.seeds, list(map(figures, runs)))


if __name__ == "__main__":
    main()
