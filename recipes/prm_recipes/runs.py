"""A whole run from a recipe."""

from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm_recipes.problems import load_splits
from prm_recipes.recipe import Recipe
from prm_recipes.recipe_files import load_recipe


def run(recipe: Recipe | str, out: str | Path, overwrite: bool = False) -> dict[str, Any]:
    """Every stage of a recipe, or of the one with this name. Returns what `summary.json` holds.

    The same call goes on where an earlier one stopped.
    """
    recipe = load_recipe(recipe) if isinstance(recipe, str) else recipe
    recipe.require_policy()
    files = recipe.problems
    if not recipe.safety.methods and (
        recipe.dpo or recipe.safety.teacher or files.pairs_file or files.plain_column
    ):
        raise InputError(
            "dpo, safety.teacher, problems.pairs_file and problems.plain_column are used only by the "
            "methods in safety.methods, which is empty. Name a method there, or leave them out."
        )
    problems = load_splits(recipe)
    from prm_recipes.agents import AgentPipeline  # torch is imported only once the input has been read
    from prm_recipes.pipeline import Pipeline
    from prm_recipes.study import Study

    stages = Study if recipe.safety.methods else Pipeline if recipe.environment is None else AgentPipeline
    return stages(recipe.suiting(problems.train[0]), problems, Path(out), overwrite).run()
