"""Whole runs from a recipe, the safety study, and their reports."""

from typing import TYPE_CHECKING

from prm.exports import on_demand

if TYPE_CHECKING:
    from prm_recipes.recipe_files import load_recipe
    from prm_recipes.runs import run

__all__, __getattr__, __dir__ = on_demand(__name__, __file__, extra="all")
