"""A chat model as a scorer: it reasons about the steps, and then gives a verdict."""
