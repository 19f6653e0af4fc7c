# RL on the verifier's verdict, and on a reward model that was trained on its verdicts.
extends: safety
safety: {methods: [sft, outcome_rl, reward_model_rl]}
