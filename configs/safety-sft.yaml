# Fine-tuning on a teacher's answers, with and without its analysis.
extends: safety
safety: {methods: [plain, sft_plain, sft]}
