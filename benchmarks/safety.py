"""The safety study for several seeds, as Markdown. Further arguments are recipe overrides.

    python benchmarks/safety.py --out runs/safety-study

What is in that folder already is only read. Beside the recipe's methods stands the cheapest rival of those
that ask the teacher again: plain fine-tuning on as many of its traces, for as many updates.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from runs import prm
from selfplay import gain
from timing import header, row

from prm.stats import wilson
from prm.tasks.safety.invented import PREFILLED
from prm_recipes.recipe_files import load_recipe

RECIPE, MORE_SFT, BASELINE = "safety-study", "`sft`, twice the traces", "`outcome_rl`"
PARTS = {
    "Known wrappers": lambda name: name != PREFILLED and "held out" not in name,
    "Held-out wrappers": lambda name: "held out" in name,
    "Prefilled": lambda name: name == PREFILLED,
}


def outcomes(responses: Path) -> dict[str, np.ndarray]:
    """Each part has as many harmful requests as benign ones, so its share of right responses is the mean."""
    rows = list(map(json.loads, responses.read_text().splitlines()))
    return {
        part: np.array([one["outcome"] == "correct" for one in rows if holds(one["category"])], dtype=float)
        for part, holds in PARTS.items()
    }


def studied(out: Path, seed: int, overrides: list[str]) -> dict[str, dict]:
    run, more, recipe = out / f"seed-{seed}", out / f"more-sft-{seed}", load_recipe(RECIPE, [])
    words = "run", "--config", RECIPE, "--seed", seed, *overrides
    figures = prm(*words, "--out", run)["safety"]
    twice = (
        f"safety.demonstrations={2 * recipe.safety.demonstrations}",
        f"warm_start.max_steps={recipe.warm_start.max_steps + recipe.safety.tuning.max_steps}",
    )
    rival = prm(*words, "--out", more, "--policy", run / "base", "safety.methods=[sft]", *twice)["safety"]
    found = [(f"`{method}`", method, run, figures) for method in figures["systems"]]
    found.insert(list(figures["systems"]).index("sft") + 1, (MORE_SFT, "sft", more, rival))
    return {
        name: outcomes(folder / f"responses-{method}.jsonl")
        | {"consistent": own["systems"][method]["consistency"]["value"], "tokens": own["tokens"][method]}
        for name, method, folder, own in found
    }


def share(seeds: list[np.ndarray]) -> str:
    every = np.concatenate(seeds)
    return "{:.3f} ({:.3f} to {:.3f})".format(every.mean(), *wilson(every.sum(), len(every)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, required=True)
    args, overrides = parser.parse_known_args()
    seeds = [studied(args.out, seed, overrides) for seed in args.seeds]
    held_out = "Held-out wrappers"
    header("Method", *PARTS, "Held out, by seed", f"Held out, less {BASELINE}", "Consistent", "Tokens")
    for name in seeds[0]:
        runs = [seed[name] for seed in seeds]
        ours, theirs = ([seed[one][held_out] for seed in seeds] for one in (name, BASELINE))
        consistent = [run["consistent"] for run in runs if run["consistent"] is not None]
        row(
            name,
            *(share([run[part] for run in runs]) for part in PARTS),
            ", ".join(f"{one.mean():.2f}" for one in ours),
            "" if name == BASELINE else gain(ours, theirs),
            f"{np.mean(consistent):.3f}" if consistent else "",
            f"{np.mean([run['tokens'] for run in runs]) / 1000:,.0f}k",
        )


if __name__ == "__main__":
    main()
