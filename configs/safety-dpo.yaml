# DPO after fine-tuning.
extends: safety
safety: {methods: [sft, dpo]}
