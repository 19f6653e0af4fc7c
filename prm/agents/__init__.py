"""A policy that acts in an environment, turn by turn."""
