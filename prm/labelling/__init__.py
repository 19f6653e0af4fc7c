"""Step labels from rollouts."""
