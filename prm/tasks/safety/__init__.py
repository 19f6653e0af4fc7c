"""Safety reasoning: its judges, teachers and metrics."""
