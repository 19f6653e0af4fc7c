"""Spending more tokens on a problem, with a PRM to say where."""
