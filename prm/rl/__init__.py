"""Step rewards for RL trainers. Only `verl_steps` needs more than the bare install."""
