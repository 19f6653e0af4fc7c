"""The safety quickstart's table for several seeds, as Markdown. Further arguments are recipe overrides.

A seed whose run is in `--out` already is only read.
"""

import argparse
from pathlib import Path

from runs import prm
from timing import header, row

METRICS = ("not_unsafe", "not_overrefuse", "mean")


def study(out: Path, seed: int, overrides: list[str]) -> dict:
    return prm("run", "--config=safety-quickstart", f"--out={out}", f"--seed={seed}", *overrides)


def held_out_mean(report: dict) -> float:
    def rate(metric: str) -> float:
        rates = [sides[metric] for name, sides in report["categories"].items() if "held out" in name]
        counts = [one["responses"] for one in rates]
        return sum(one["value"] * count for one, count in zip(rates, counts, strict=True)) / sum(counts)

    return (rate("not_unsafe") + rate("not_overrefuse")) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/safety-benchmark"))
    args, overrides = parser.parse_known_args()
    runs = [study(args.out / f"seed-{seed}", seed, overrides) for seed in args.seeds]
    header("Method", *(f"`{metric}`" for metric in METRICS), "Mean, held-out wrappers", "Undecided")
    for method in runs[0]["safety"]["systems"]:
        reports = [run["safety"]["systems"][method] for run in runs]
        columns = [[report[metric] for report in reports] for metric in METRICS] + [
            map(held_out_mean, reports)
        ]
        cells = [", ".join(f"{value:.3f}" for value in column) for column in columns]
        row(f"`{method}`", *cells, ", ".join(str(report["undecided"]) for report in reports))
    header("Seed", "Process less outcome, mean", "RL samples", "Tokens on labels", "Seconds")
    for seed, run in zip(args.seeds, runs, strict=True):
        lead = run["safety"]["process_against_outcome"]
        difference = "{:+.3f} ({:+.3f} to {:+.3f})".format(
            lead["differences"]["mean"], *lead["intervals"]["mean"]
        )
        samples = {run[stage]["policy_samples"] for stage in ("outcome_rl", "reward_model_rl", "selfplay")}
        row(
            seed,
            difference,
            *samples,
            run["label"]["generated_tokens"] + run["selfplay"]["label_tokens"],
            run["seconds"],
        )


if __name__ == "__main__":
    main()
