"""Whole runs from a recipe, the safety study, and their reports."""
