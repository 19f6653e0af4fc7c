# A tiny agent learns to settle returns in a shop, with five tools. Nothing is downloaded.
policy: tiny
environment: prm.tasks.shop:Shop
problems: {source: shop, train: 8000, validation: 256, test: 400}
sampling: {max_new_tokens: 12, max_turns: 7, batch_size: 2048}

warm_start:
  # Stop early: labels need a policy that is still often wrong.
  target_accuracy: 0.35
  eval_every: 60
  max_steps: 3000
  epochs: 10
  lr: 2.0e-3
  warmup: 0.02
  schedule: constant

label: {problems: 1200, samples: 4, rollouts: 4}

train:
  head: {kind: likelihood}
  max_steps: 600
  lr: 1.0e-3
