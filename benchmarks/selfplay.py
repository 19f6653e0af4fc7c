"""What step rewards add in self-play when only a tenth of the problems have answers.

Each seed starts from the quickstart's first policy, and is measured on that recipe's test problems.
A second start of this script does only what is missing.
"""

import argparse
import json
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

BASELINE = "Outcome"
ARMS = {
    BASELINE: ["selfplay.advantage=outcome", "selfplay.lr=1e-4"],
    "Correct samples alone": ["selfplay.advantage=rft", "selfplay.lr=1e-4"],
    "Correct samples alone, the recipe's rate": ["selfplay.advantage=rft"],
    "Frozen PRM": ["selfplay.retrain_updates=0"],
    "Retrained PRM": ["selfplay.retrain_lr=1e-4"],
}
POOL, ANSWERED = 1000, 100
# At the recipe's rates, a model that is trained on so few problems forgets the others.
GENTLE = "train.lr=1e-4", "train.max_steps=200"


@dataclass(frozen=True)
class Seed:
    number: int
    out: Path

    def prm(self, name: str, *words: object) -> dict:
        """A command's summary."""
        if not (saved := self.out / f"{name}.json").exists():
            recipe = "--config=quickstart", f"--seed={self.number}", "threads=1"
            saved.write_text(json.dumps(prm(*words, "--out", self.out / name, *recipe)))
        return json.loads(saved.read_text())

    def write_problems(self) -> None:
        chosen = load_splits(load_recipe("quickstart").but(seed=self.number)).train[-POOL:]
        bare = [problem.model_copy(update={"answer": None, "solution": None}) for problem in chosen]
        write_records(self.out / "answered.jsonl", chosen[:ANSWERED])
        write_records(self.out / "pool.jsonl", chosen[:ANSWERED] + bare[ANSWERED:])

    def play(self) -> dict[str, dict]:
        """Each arm's summary. The labels, and so the PRM, come from the answered problems alone."""
        self.write_problems()
        brief = "label.problems=64", "train.max_steps=1", "evaluate.n=1", "selfplay=null"
        self.prm("first", "run", *brief)  # only its policy is used
        policy, labels = self.out / "first" / "policy", self.out / "labels.jsonl"
        answered = "--problems", self.out / "answered.jsonl", "--policy", policy
        made = self.prm(labels.name, "label", *answered, "label.samples=16")
        self.prm("prm", "train", "--data", labels, "--model", policy, *GENTLE)
        summaries = {}
        for name, settings in ARMS.items():
            rewards = ["--model", self.out / "prm", "--replay", labels, *GENTLE] if "PRM" in name else []
            pool = "--problems", self.out / "pool.jsonl", "--policy", policy
            summaries[name] = self.prm(name, "selfplay", *pool, *rewards, *settings)
            summaries[name]["label_tokens"] += made["generated_tokens"] if rewards else 0
        return summaries

    @cache  # noqa: B019
    def solved(self, name: str) -> np.ndarray:
        """The share of eight samples that are right, for each held-out problem."""
        recipe, policy = load_recipe("quickstart"), self.out / name / "policy"
        with open_solver(policy, recipe.sampling, recipe.verification) as solver:
            groups = solver.solve(load_splits(recipe.but(seed=self.number)).test, 8, seed=0)
        return np.array([np.mean([sample.correct for sample in group]) for group in groups])


def gain(ours: list[np.ndarray], theirs: list[np.ndarray]) -> str:
    """Paired by problem. The interval covers the draw of problems, and not that of seeds."""
    gaps = 100 * (np.concatenate(ours) - np.concatenate(theirs))
    low, high = intervals(lambda drawn: {"": drawn @ gaps / len(gaps)}, len(gaps))[""]
    return f"{gaps.mean():+.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-selfplay"))
    args = parser.parse_args()
    seeds = [Seed(number, args.out / f"seed-{number}") for number in args.seeds]
    played = [seed.play() for seed in seeds]
    print("Before self-play:", ", ".join(f"{100 * seed.solved('first').mean():.1f}" for seed in seeds))
    header("Rewards", "Samples", "Label tokens", "Alarms", "Right, by seed", "Mean", f"Against `{BASELINE}`")
    for name in ARMS:
        summaries, solved = [arms[name] for arms in played], [seed.solved(name) for seed in seeds]
        row(
            name,
            f"{summaries[0]['policy_samples']:,}",
            f"{np.mean([one['label_tokens'] for one in summaries]):,.0f}",
            sum(len(one["alarms"]) for one in summaries),
            ", ".join(f"{100 * one.mean():.1f}" for one in solved),
            f"{100 * np.mean(solved):.1f}",
            "" if name == BASELINE else gain(solved, [seed.solved(BASELINE) for seed in seeds]),
        )


if __name__ == "__main__":
    main()
