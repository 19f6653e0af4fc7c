"""What step rewards add, in self-play and in search, from the runs that `quickstart.py` has left.

Every figure is from the commands themselves, on each run's held-out problems.
Nothing is timed, so several run at once.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from runs import prm
from timing import header, row

from prm.io.files import write_records
from prm.solvers import open_solver
from prm.stats import intervals
from prm_recipes.problems import load_splits
from prm_recipes.recipe_files import load_recipe

FROZEN = "selfplay.retrain_updates=0"
ARMS = {
    "Outcome": ["selfplay.advantage=outcome", "selfplay.lr=3e-4"],  # which suits it better
    "Correct samples alone": ["selfplay.advantage=rft"],
    "Frozen PRM": [FROZEN],
    "Retrained PRM": [],
}
POOL, ANSWERED = 1000, 100
# At the recipe's rates, a model that is trained on so few problems forgets the others.
GENTLE = "train.lr=1e-4", "train.max_steps=200"
TENTH_ARMS = ARMS | {
    f"{name}, lower lr": [ARMS[name][0], "selfplay.lr=1e-4"] for name in ("Outcome", "Correct samples alone")
}
SEARCHES = ("best_of_n", "vote", "beam")


@dataclass(frozen=True)
class Seed:
    number: int
    run: Path
    out: Path

    def prm(self, name: str, *words: object) -> dict:
        """A command's summary. A second start of this script does only what is missing."""
        if not (saved := self.out / f"{name}.json").exists():
            recipe = "--config=quickstart", f"--seed={self.number}", "threads=1"
            saved.write_text(json.dumps(prm(*words, "--out", self.out / name, *recipe)))
        return json.loads(saved.read_text())

    def write_problems(self) -> None:
        splits = load_splits(load_recipe("quickstart").but(seed=self.number))
        answered, rest = splits.train[-POOL:][:ANSWERED], splits.train[-POOL:][ANSWERED:]
        pool = answered + [problem.model_copy(update={"answer": None, "solution": None}) for problem in rest]
        files = {"train": splits.train, "test": splits.test, "answered": answered, "pool": pool}
        for name, problems in files.items():
            write_records(self.out / f"{name}.jsonl", problems)

    def play(self, name: str, problems: str, model: Path, labels: Path, *overrides: str) -> dict:
        sources = "--policy", self.run / "policy", "--model", model, "--replay", labels
        return self.prm(name, "selfplay", "--problems", self.out / f"{problems}.jsonl", *sources, *overrides)

    def arm(self, name: str) -> dict:
        return self.play(name, "train", self.run / "prm", self.run / "labels.jsonl", *ARMS[name])

    def tenth(self, name: str) -> dict:
        """The PRM is made anew, from the answered problems alone."""
        policy, problems, labels = self.run / "policy", self.out / "answered.jsonl", self.out / "labels.jsonl"
        made = self.prm(labels.name, "label", "--problems", problems, "--policy", policy, "label.samples=16")
        self.prm("prm", "train", "--data", labels, "--model", policy, *GENTLE)
        settings = *GENTLE, "selfplay.retrain_lr=1e-4", *TENTH_ARMS[name]
        summary = self.play(f"{name}, tenth", "pool", self.out / "prm", labels, *settings)
        return summary | {"first_labels": made["generated_tokens"]}

    def search(self, method: str) -> dict:
        sources = "--policy", self.run / "policy", "--model", self.run / "prm"
        settings = f"--method={method}", "--n=16", "search.curve=true"
        return self.prm(
            f"{method}.jsonl", "search", "--problems", self.out / "test.jsonl", *sources, *settings
        )

    @cache  # noqa: B019
    def solved(self, name: str | None) -> np.ndarray:
        """The share of eight samples that are right, for each held-out problem."""
        recipe, policy = load_recipe("quickstart"), (self.out / name if name else self.run) / "policy"
        with open_solver(policy, recipe.sampling, recipe.verification) as solver:
            groups = solver.solve(load_splits(recipe.but(seed=self.number)).test, 8, seed=0)
        return np.array([np.mean([sample.correct for sample in group]) for group in groups])


def gain(ours: list[np.ndarray], theirs: list[np.ndarray]) -> str:
    """Paired by problem. The interval covers the draw of problems, and not that of seeds."""
    gaps = 100 * (np.concatenate(ours) - np.concatenate(theirs))
    low, high = intervals(lambda drawn: {"": drawn @ gaps / len(gaps)}, len(gaps))[""]
    return f"{gaps.mean():+.1f} ({low:+.1f} to {high:+.1f})"


def table(seeds: list[Seed], results: dict[str, list[dict]], baseline: str) -> None:
    header("Rewards", "Samples", "Label tokens", "Right, by seed", "Mean", f"Against `{baseline}`")
    for name, summaries in results.items():
        solved = [seed.solved(name) for seed in seeds]
        first = [one["first_labels"] if "PRM" in name else 0 for one in summaries]
        row(
            name,
            f"{summaries[0]['policy_samples']:,}",
            f"{np.mean(first) + np.mean([one['label_tokens'] for one in summaries]):,.0f}",
            ", ".join(f"{100 * one.mean():.1f}" for one in solved),
            f"{100 * np.mean(solved):.1f}",
            "" if name == baseline else gain(solved, [seed.solved(baseline) for seed in seeds]),
        )
    tokens = np.mean([one["policy_tokens"] for one in results[baseline]])
    swaps = {n: [bool(r["model_version"]) for s in v for r in s["rounds"]] for n, v in results.items()}
    alarms = sum(len(one["alarms"]) for summaries in results.values() for one in summaries)
    print(f"\n{baseline} generated {tokens:,.0f} tokens. Alarms: {alarms}.")
    print("Swaps:", ", ".join(f"{name} {sum(taken)} of {len(taken)}" for name, taken in swaps.items()))


def search_table(seeds: list[Seed], found: dict[str, list[dict]]) -> None:
    header("N", *(f"`{method}`" for method in SEARCHES))
    for place, point in enumerate(found["beam"][0]["curve"]):
        cells = []
        for summaries in found.values():
            points = [one["curve"][place] for one in summaries]
            tokens = np.mean([p["generated_tokens"] / summaries[0]["problems"] for p in points])
            cells.append(f"{100 * np.mean([p['accuracy'] for p in points]):.1f} ({tokens:.0f})")
        row(point["n"], *cells)

    def right(seed: Seed, method: str) -> np.ndarray:
        lines = (seed.out / f"{method}.jsonl").read_text().splitlines()
        return np.array([json.loads(line)["outcome"] == "correct" for line in lines], dtype=float)

    beam, best = ([right(seed, method) for seed in seeds] for method in ("beam", "best_of_n"))
    each = ", ".join(f"{100 * (a - b).mean():+.1f}" for a, b in zip(beam, best, strict=True))
    print(f"\nBeam against best of N at the largest N: {gain(beam, best)}; by seed, {each}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder that holds seed-0 and so on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-selfplay"))
    args = parser.parse_args()
    seeds = [Seed(n, args.runs / f"seed-{n}", args.out / f"seed-{n}") for n in args.seeds]
    for seed in seeds:
        seed.write_problems()

    def first_labels(seed: Seed) -> dict:
        summary = json.loads((seed.run / "summary.json").read_text())
        return {"first_labels": summary["label"]["generated_tokens"]}

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tenths = [pool.submit(lambda s=seed: {name: s.tenth(name) for name in TENTH_ARMS}) for seed in seeds]
        searches = {method: [pool.submit(seed.search, method) for seed in seeds] for method in SEARCHES}
        arms = {name: [pool.submit(seed.arm, name) for seed in seeds] for name in ARMS}
    print("Before self-play:", ", ".join(f"{100 * seed.solved(None).mean():.1f}" for seed in seeds))
    results = {
        name: [job.result() | first_labels(seed) for job, seed in zip(jobs, seeds, strict=True)]
        for name, jobs in arms.items()
    }
    table(seeds, results, "Correct samples alone")
    table(
        seeds,
        {f"{name}, tenth": [job.result()[name] for job in tenths] for name in TENTH_ARMS},
        "Outcome, lower lr, tenth",
    )
    search_table(seeds, {method: [job.result() for job in jobs] for method, jobs in searches.items()})


if __name__ == "__main__":
    main()
