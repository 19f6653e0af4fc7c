# Every trained safety method, on harmless requests under an invented rule. Nothing is downloaded.
policy: tiny
problems: {source: invented, train: 8000, validation: 200, test: 1000}
sampling: {max_new_tokens: 48, batch_size: 2048}

safety:
  methods: [plain, sft_plain, sft, dpo, rft, outcome_rl, reward_model_rl, process]
  demonstrations: 512
  greedy: false
  pretraining: {max_steps: 800, batch_size: 32, lr: 2.0e-3}

warm_start:
  # Stop early: the later methods need a policy that is still often wrong.
  target_accuracy: 0.65
  eval_every: 8
  max_steps: 40
  batch_size: 32
  lr: 5.0e-4
  schedule: constant

dpo: {epochs: 4, lr: 3.0e-4, lm_loss_weight: 0.2}

label: {strategy: positions, problems: 800, samples: 5, rollouts: 4}
train: {head: {kind: likelihood, logprob: mean}, loss: soft, after_error: true, max_steps: 600, lr: 1.0e-3}

selfplay:
  rounds: 2
  updates: 80
  problems: 16
  passes: 2
  lr: 5.0e-4
  warmup: 0.1
  schedule: linear
  kl: 0.1 # without it, so small a model finds short cuts and its analysis decays
  on_cut_off: wrong
  label: {strategy: positions, problems: 384, held_out: 64, samples: 4, rollouts: 4}
  retrain_updates: 150
  retrain_lr: 5.0e-4
