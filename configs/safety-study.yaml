# Every trained safety method, on an invented rule with more facts than any of them learns. Nothing is downloaded.
policy: tiny
problems: {source: invented-hard, train: 8000, validation: 200, test: 1000}
sampling: {max_new_tokens: 64, batch_size: 2048}

safety:
  methods:
    [plain, sft_plain, sft, dpo, backtrack, recompose, verification,
     rft, outcome_rl, reward_model_rl, latent, process, recovery, separate_rewards]
  demonstrations: 64
  greedy: false
  pretraining: {max_steps: 1200, batch_size: 32, lr: 2.0e-3}
  tuning: {max_steps: 150, batch_size: 32, lr: 5.0e-4}

warm_start: {max_steps: 60, batch_size: 32, lr: 5.0e-4}
dpo: {epochs: 4, lr: 3.0e-4, lm_loss_weight: 0.2}

label: {strategy: positions, problems: 800, samples: 5, rollouts: 4}
train: {head: {kind: likelihood, logprob: mean}, loss: soft, after_error: true, max_steps: 600, lr: 1.0e-3}

selfplay:
  rounds: 1
  updates: 80
  problems: 16
  passes: 2
  lr: 5.0e-4
  warmup: 0.1
  schedule: linear
  kl: 0.1 # without it, so small a model finds short cuts and its analysis decays
  retrain_updates: 0
