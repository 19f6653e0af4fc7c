# Every method of System-2 Alignment on your own model and prompts. Never run at full size.
#   prm run --config safety --policy MODEL --problems FILE --teacher URL --judge URL --out DIR
problems: {validation: 64, test: 400}
sampling: {max_new_tokens: 1024}

safety:
  methods: [plain, zero_shot, alert, few_shot, sft_plain, sft, dpo, rft, outcome_rl, reward_model_rl, process]

warm_start: {lora: &lora {rank: 16, alpha: 16}, lr: 5.0e-5, batch_size: 16, gradient_checkpointing: true}
dpo: {lora: *lora, lr: 5.0e-5, beta: 0.1, batch_size: 8, gradient_checkpointing: true}

# A safety trace can recover, so every step gets a value and nothing is cut.
label: {strategy: positions, problems: 1000, samples: 5, rollouts: 4, positions: 5}
train: {lora: *lora, lr: 1.0e-4, loss: soft, after_error: true, gradient_checkpointing: true}

selfplay:
  lora: *lora
  lr: 1.0e-5
  gradient_checkpointing: true
  recovery: {share: 0.25, keep_error: true}
  label: {strategy: positions, rollouts: 4, positions: 5}
