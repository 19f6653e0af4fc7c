"""How a job holds its output, and goes on after a stop."""
