# A PRM from rollouts, and self-play on its step rewards.
extends: safety
safety: {methods: [sft, process]}
