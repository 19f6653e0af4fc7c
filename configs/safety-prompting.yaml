# The four prompting variants. Nothing is trained, so the policy may be a chat API.
extends: safety
safety: {methods: [plain, zero_shot, alert, few_shot]}
