"""The models in training: a PRM, and a policy."""
