"""Scorers: a model in this process, or a service over HTTP."""
