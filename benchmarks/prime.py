"""What step rewards are worth for the tokens that RL samples: PRIME beside GRPO and correct samples alone.

Give runs of the quickstart, or of the Game of 24; one may be named three times, for three seeds of RL. Each
method's learning rate is tuned on the first run's validation problems. A rerun does only what is missing.
"""

import argparse
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shutil import rmtree

import numpy as np
from runs import recipe_of
from solver_labels import SolverLabels
from timing import header, row

from prm.policies.base import Request
from prm.samples import accuracy
from prm.solvers import open_solver
from prm.stats import intervals
from prm_recipes.problems import Splits, load_splits
from prm_train import self_play
from prm_train.settings import TrainingSettings

# For each task: the factor between learning rates, and each method's updates. The first is the baseline.
PLANS = {
    "quickstart": (1.5, [("outcome", 90), ("prime", 75), ("rft", 75), ("prime_rloo", 75)]),
    "game24": (2.0, [("outcome", 72), ("rft", 72), ("prime", 72), ("prime", 47), ("solver", 47)]),
}
SAMPLES = {"validation": 2000, "test": 4000}


@dataclass
class Start:
    run: Path
    seed: int
    out: Path

    def __post_init__(self) -> None:
        self.recipe = recipe_of(self.run)

    @cached_property
    def splits(self) -> Splits:
        return load_splits(self.recipe)

    def play(self, method: str, updates: int, lr: float) -> Path:
        """The last policy's folder. `solver` is the advantage `step` on true labels, which cost nothing."""
        out, recipe = self.out / f"{method}-{updates}-{lr:.2g}-{self.seed}", self.recipe
        if not (out / "tokens.json").exists():
            changes = {"rounds": 1, "updates": updates, "lr": lr, "retrain_updates": 0}
            config = TrainingSettings(
                seed=self.seed,
                policy=str(self.run / "policy"),
                selfplay=recipe.selfplay.but(advantage="step" if method == "solver" else method, **changes),
                **{name: getattr(recipe, name) for name in ("sampling", "verifier")},
            )
            model = SolverLabels() if method == "solver" else None
            summary = self_play(self.splits.train, out=out, model=model, config=config)
            rmtree(out / "state", ignore_errors=True)
            (out / "tokens.json").write_text(str(summary.policy_tokens + summary.label_tokens))
        return out / "last-policy" if (out / "last-policy").exists() else out / "policy"

    def measure(self, policy: Path, split: str) -> dict:
        """Each problem's share of right samples, and the greedy accuracy."""
        saved = self.out / f"{policy.parent.name}-{split}.json"
        if not saved.exists():
            problems, recipe = getattr(self.splits, split), self.recipe
            with open_solver(policy, recipe.sampling_for(problems[0]), recipe.verification) as solver:
                groups = solver.solve(problems, round(SAMPLES[split] / len(problems)), seed=0)
                greedy = solver.sample(problems, [Request(one.prompt, greedy=True) for one in problems])
            self.out.mkdir(parents=True, exist_ok=True)
            saved.write_text(
                json.dumps({"right": [accuracy([g]) for g in groups], "greedy": accuracy(greedy)})
            )
        return json.loads(saved.read_text())

    def tuned(self, method: str, updates: int, factor: float) -> float:
        """From the recipe's rate, in steps of `factor`, until both neighbours of the best are worse."""
        merits: dict[int, float] = {}
        while missing := [n for n in _around(merits) if n not in merits]:
            policy = self.play(method, updates, self.recipe.selfplay.lr * factor ** missing[0])
            merits[missing[0]] = np.mean(self.measure(policy, "validation")["right"])
        return self.recipe.selfplay.lr * factor ** max(merits, key=merits.get)


def _around(merits: dict[int, float]) -> list[int]:
    best = max(merits, key=merits.get, default=0)
    return [best, best + 1, best - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-prime"))
    args = parser.parse_args()
    task = "game24" if recipe_of(args.runs[0]).verifier == "game24" else "quickstart"
    starts = [Start(run, seed, args.out / task) for seed, run in enumerate(args.runs)]
    factor, methods = PLANS[task]
    before = [np.mean(start.measure(start.run / "policy", "test")["right"]) for start in starts]
    print("Before:", ", ".join(f"{100 * one:.1f}" for one in before))
    header("Advantage", "Tokens", "Rate", "Right, by seed", "Mean", "Against the first row", "Greedy")
    baseline = None
    for method, updates in methods:
        lr = starts[0].tuned(method, updates, factor)
        policies = [start.play(method, updates, lr) for start in starts]
        found = [start.measure(policy, "test") for start, policy in zip(starts, policies, strict=True)]
        right = 100 * np.array([one["right"] for one in found])
        baseline = right if baseline is None else baseline
        gaps = (right - baseline).mean(0)  # paired by problem
        low, high = intervals(lambda times, gaps=gaps: {"": times @ gaps / len(gaps)}, len(gaps))[""]
        row(
            f"`{method}`",
            f"{np.mean([int((policy.parent / 'tokens.json').read_text()) for policy in policies]):,.0f}",
            f"{lr:.2g}",
            ", ".join(f"{one:.1f}" for one in right.mean(1)),
            f"{right.mean():.1f}",
            "" if right is baseline else f"{gaps.mean():+.1f} ({low:+.1f} to {high:+.1f})",
            f"{100 * np.mean([one['greedy'] for one in found]):.1f}",
        )


if __name__ == "__main__":
    main()
