# The four methods that learn from the policy's own wrong responses.
extends: safety
safety: {methods: [sft, backtrack, recompose, verification, latent]}
