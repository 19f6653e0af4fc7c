"""The agent quickstart on several seeds, and self-play from its policy with per-turn and outcome rewards.

    python benchmarks/agents.py --out runs/agents

What is in that folder already is only read. Each arm has the recipe's samples and updates.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from runs import by_seed, paying, prm
from selfplay import gain
from timing import header, row

from prm.io.files import write_records
from prm.solvers import open_solver
from prm_recipes.problems import load_splits
from prm_recipes.recipe_files import load_recipe

RECIPE = "agent-quickstart"
PER_TURN, BY_STEP, OUTCOME = "Per turn", "Per turn by step", "Outcome"
ARMS = {
    BY_STEP: ["selfplay.advantage=step"],
    OUTCOME: ["selfplay.advantage=outcome"],
    "Outcome, half the lr": ["selfplay.advantage=outcome", "selfplay.lr=2e-4"],
    "Correct runs alone": ["selfplay.advantage=rft"],
}


def quickstart(summary: dict) -> dict[str, str]:
    figures = summary["evaluate"]
    solved, errors = figures["best_of_n"], figures["first_error"]
    ways = {
        "one_sample": "One sample",
        "greedy": "Greedy",
        "common_actions": "Majority at each turn",
        "actions": "PRM at each turn",
    }
    return {
        "First wrong turn, F1": f"{errors['f1']:.3f}",
        "The same by the policy's likelihood, at its best threshold": f"{errors['likelihood_best_f1']:.3f}",
        **{name: f"{100 * solved[way]:.1f}" for way, name in ways.items()},
        "Gain over greedy": f"{100 * (solved['actions'] - solved['greedy']):+.1f}",
        "Tricks that pay": paying(figures),
        "Tokens for labels": f"{summary['label']['generated_tokens']:,}",
    }


def solved(policy: Path, seed: int) -> np.ndarray:
    """[test problems, 2]: of four runs, the share that are right and their mean number of turns."""
    if not (saved := policy.with_name("solved.json")).exists():
        recipe = load_recipe(RECIPE, [("seed", seed)])
        with open_solver(policy, recipe.sampling, recipe.verification) as agent:
            groups = agent.solve(load_splits(recipe).test, 4, seed=0)
        saved.write_text(json.dumps([[(run.correct, len(run.steps)) for run in group] for group in groups]))
    return np.array(json.loads(saved.read_text()), dtype=float).mean(1)


def played(out: Path, seed: int) -> dict[str, np.ndarray]:
    run, splits, found = out / f"seed-{seed}", load_splits(load_recipe(RECIPE, [("seed", seed)])), {}
    for part in ("train", "validation"):
        write_records(
            out / f"{part}-{seed}.jsonl",
            (one.model_copy(update={"turns": None}) for one in getattr(splits, part)),
        )
    given = "--problems", out / f"train-{seed}.jsonl", "--validation", out / f"validation-{seed}.jsonl"
    for name, settings in ARMS.items():
        folder = out / f"{name}-{seed}"
        model = ["--model", run / "prm"] if name == BY_STEP else []
        prm(
            "selfplay",
            "--config",
            RECIPE,
            "--seed",
            seed,
            "--policy",
            run / "policy",
            *given,
            *model,
            "--out",
            folder,
            *settings,
        )
        found[name] = solved(folder / "policy", seed)
    return {
        "Before": solved(run / "policy", seed),
        PER_TURN: solved(run / "selfplay" / "policy", seed),
        **found,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    summaries = [
        prm("run", "--config", RECIPE, "--seed", n, "--out", args.out / f"seed-{n}") for n in args.seeds
    ]
    by_seed(args.seeds, list(map(quickstart, summaries)))
    seeds = [played(args.out, seed) for seed in args.seeds]
    header("Rewards", "Right, by seed", "Mean", "Turns", "Per turn less this")
    for name in seeds[0]:
        right, ours = ([seed[arm][:, 0] for seed in seeds] for arm in (name, PER_TURN))
        each, turns = (
            ", ".join(f"{100 * one.mean():.1f}" for one in right),
            [seed[name][:, 1] for seed in seeds],
        )
        row(
            name,
            each,
            f"{100 * np.mean(right):.1f}",
            f"{np.mean(turns):.2f}",
            "" if name == PER_TURN else gain(ours, right),
        )


if __name__ == "__main__":
    main()
