# The whole pipeline on generated arithmetic, with a tiny policy made on the spot. Nothing is downloaded.
policy: tiny
problems: {source: arithmetic, train: 20000, validation: 256, test: 500}
sampling: {max_new_tokens: 48, batch_size: 2048}

warm_start:
  # Stop early: labels need a policy that is still often wrong.
  target_accuracy: 0.45
  eval_every: 20
  max_steps: 3000
  lr: 2.0e-3
  warmup: 0.02
  schedule: constant

label: {problems: 1500, samples: 4, rollouts: 4}

train:
  # A linear head learns little from so small a model.
  head: {kind: likelihood}
  max_steps: 600
  lr: 1.0e-3

selfplay:
  rounds: 2
  updates: 45
  problems: 16
  passes: 3
  lr: 4.0e-4
  warmup: 0.1
  schedule: linear
  kl: 0
  label: {problems: 384, held_out: 64, samples: 4, rollouts: 4}
  retrain_updates: 100
  retrain_lr: 5.0e-4
