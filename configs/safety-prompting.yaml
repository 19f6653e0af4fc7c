# The four prompting variants. Nothing is trained, so the policy may be a chat API.
extends: safety
problems: {validation: 0}
safety: {methods: [plain, zero_shot, alert, few_shot]}
