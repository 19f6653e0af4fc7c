"""Step rewards for RL trainers. Only `trl_steps`, `verl_steps` and `verl_agent` import a trainer."""
