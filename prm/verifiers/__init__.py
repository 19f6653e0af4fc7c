"""Verifiers judge a finished response."""
