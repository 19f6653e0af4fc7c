"""The reward model: encoding, the forward pass and checkpoints."""
