"""Implicit PRMs beside the PRM from rollouts, in runs of the quickstart or of the Game of 24.

They learn from the outcomes of the run's own labelled samples, with the recipe's training settings.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import solver_labels
from runs import recipe_of
from timing import header, row

import prm
from prm.evaluation.first_error import first_error_metrics
from prm.samples import Sample
from prm.scorers.base import scored
from prm.solvers import open_solver
from prm.stats import intervals
from prm.tasks import arithmetic
from prm.tasks.game24.verifier import puzzle_numbers
from prm_recipes.problems import load_splits
from prm_train import train_prm

# Groups of 8 for each test problem, so that 100 puzzles give as many as the quickstart's 500 problems.
GROUPS = 500


def first_error(sample: Sample) -> int | None:
    if puzzle_numbers(sample.problem):
        return solver_labels.first_error(sample.problem, sample.steps)
    return arithmetic.first_error(sample.problem.prompt, sample.steps)


def measure(model: Path, groups: list[list[Sample]]) -> tuple[float, np.ndarray]:
    """The first-error F1 at the PRM's own threshold, and whether its choice in each group is right."""
    samples = [one for group in groups for one in group]
    results = list(scored(prm.Scorer.load(model), [one.item for one in samples]))
    f1 = first_error_metrics([one.first_error for one in results], list(map(first_error, samples))).f1
    rewards = iter(one.reward for one in results)
    return f1, np.array([max(group, key=lambda _: next(rewards)).correct for group in groups], dtype=float)


def compare(run: Path, out: Path, losses: list[str]) -> None:
    recipe, labels = recipe_of(run), json.loads((run / "summary.json").read_text())["label"]
    test = load_splits(recipe).test
    with open_solver(run / "policy", recipe.sampling_for(test[0]), recipe.verification) as sampler:
        drawn = [one for seed in range(GROUPS // len(test)) for one in sampler.solve(test, 8, seed)]
    groups = [[one for one in group if one.steps and one.outcome != "cut_off"] for group in drawn]
    f1, baseline = measure(run / "prm", groups)
    row(
        run.name,
        "Rollouts",
        f"{labels['generated_tokens']:,}",
        f"{f1:.3f}",
        f"{100 * baseline.mean():.1f}",
        "",
    )
    for loss in losses:
        config = recipe.but(
            train=recipe.train.checked(recipe.train.given() | {"head": "implicit", "loss": loss})
        )
        made = train_prm(run / "labels.jsonl", model=run / "policy", out=out / loss, config=config)
        f1, right = measure(made.path, groups)
        gaps = 100 * (right - baseline).reshape(-1, len(test)).mean(0)
        low, high = intervals(lambda times, gaps=gaps: {"": times @ gaps / len(gaps)}, len(gaps))[""]
        row(
            run.name,
            f"Implicit, `{loss}`, {'with' if made.reference else 'without'} the reference",
            f"{labels['generated_tokens'] - labels['rollout_tokens']:,}",
            f"{f1:.3f}",
            f"{100 * right.mean():.1f}",
            f"{gaps.mean():+.1f} ({low:+.1f} to {high:+.1f})",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--losses", nargs="+", default=["outcome", "dpo"])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-implicit"))
    args = parser.parse_args()
    header("Run", "PRM", "Sampled tokens", "First-error F1", "Best of 8", "Against rollouts")
    for run in args.runs:
        compare(run, args.out / run.name, args.losses)


if __name__ == "__main__":
    main()
