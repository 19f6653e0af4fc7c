"""What one round of `prm audit` does to the quickstart's labels, and to the PRM that is trained on them.

Give it finished quickstart folders. The truth comes from solving the arithmetic.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from runs import by_seed

import prm
from prm import Trace
from prm.io.readers import Reader
from prm.records import labels_up_to
from prm.solvers import open_solver
from prm.tasks import arithmetic
from prm_recipes.recipe import Recipe
from prm_recipes.recipe_files import load_recipe
from prm_train import train_prm

PICK = 500


def is_right(trace: Trace, step: int) -> bool:
    error = arithmetic.first_error(trace.prompt, trace.steps)
    return error is None or step < error


def label_error(traces: list[Trace]) -> float:
    """Of the labels that training uses: those up to each trace's first wrong one."""
    return fmean(
        label != is_right(trace, step)
        for trace in traces
        for step, label in enumerate(trace.labels)
        if label is not None and False not in trace.labels[:step]
    )


def held_out(run: Path, recipe: Recipe) -> list[Trace]:
    with open_solver(run / "policy", recipe.sampling, recipe.verification) as solver:
        samples = [
            one for group in solver.solve(arithmetic.generate(1000, 1000), 4, 0) for one in group if one.steps
        ]
    return [
        Trace(
            prompt=one.problem.prompt,
            segments=one.steps,
            labels=labels_up_to(arithmetic.first_error(one.problem.prompt, one.steps), len(one.steps)),
        )
        for one in samples
    ]


def figures(run: Path, seed: int) -> dict[str, str]:
    recipe, data = load_recipe("quickstart", [("seed", seed)]), run / "labels.jsonl"
    traces, test = list(Reader(data).traces()), held_out(run, recipe)
    worst = prm.audit(run / "prm", data).disputes[:100]
    picked = prm.audit(
        run / "prm", data, pick=PICK, policy=run / "policy", sampling=recipe.sampling.given()
    ).disputes
    ways = {
        "Rollouts on picked labels": [dict(one) for one in picked],
        "The PRM's own word on them": [dict(one) | {"correction": not one.label} for one in picked],
    }

    def cell(labelled: list[Trace], model: Path) -> str:
        return f"{100 * label_error(labelled):.1f}%, {prm.evaluate(model, test).first_error.f1:.3f}"

    found = {
        "Real mistakes among the worst 100": str(
            sum(one.label != is_right(traces[one.row - 1], one.step) for one in worst)
        ),
        "Before: label error, F1": cell(traces, run / "prm"),
    }
    for name, corrections in ways.items():
        corrected = prm.merge_corrections(data, corrections).traces
        with tempfile.TemporaryDirectory() as out:
            found[name] = cell(
                corrected, train_prm(corrected, model=run / "policy", out=out, config=recipe).path
            )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    runs = parser.parse_args().runs
    seeds = [json.loads((run / "summary.json").read_text())["recipe"]["seed"] for run in runs]
    by_seed(seeds, [figures(run, seed) for run, seed in zip(runs, seeds, strict=True)])


if __name__ == "__main__":
    main()
