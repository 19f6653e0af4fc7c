"""Online RL against a served PRM, which is retrained as the policy changes."""
