"""Policies write the reasoning that a PRM scores."""
