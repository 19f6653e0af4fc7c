"""The reward model: encoding, the forward pass, checkpoints and the in-process scorer."""
