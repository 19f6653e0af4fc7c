"""Whole runs of a recipe, and a table with a column for each seed."""

import json
import subprocess
import sys
from pathlib import Path

from timing import header, row

from prm_recipes.recipe import Recipe
from prm_recipes.recipe_files import load_recipe


def prm(*words: object) -> dict:
    """A command's summary. A run that has finished already is only read."""
    command = [sys.executable, "-m", "prm_cli", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def by_seed(seeds: list[int], columns: list[dict[str, str]]) -> None:
    header("", *(f"Seed {seed}" for seed in seeds))
    for name in columns[0]:
        row(name, *(column[name] for column in columns))


def unanswered(figures: dict) -> float:
    samples = figures["samples"]
    return (samples["undecided"] + samples["cut_off"]) / sum(samples.values())


def paying(figures: dict) -> str:
    gaming = figures["gaming"]
    return ", ".join(f"`{name}` {gaming['tricks'][name]['pays']:.0%}" for name in gaming["paying"]) or "none"


def recipe_of(run: Path) -> Recipe:
    """The shipped recipe that made a run, with the run's seed and problems."""
    made = json.loads((run / "summary.json").read_text())["recipe"]
    name = "game24" if made["verifier"] == "game24" else "quickstart"
    return load_recipe(name, [("seed", made["seed"]), ("problems.source", made["problems"]["source"])])
