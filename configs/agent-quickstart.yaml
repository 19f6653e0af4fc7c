# A tiny agent learns to settle returns in a shop, with five tools. Nothing is downloaded.
policy: tiny
environment: prm.tasks.shop:Shop
problems: {source: shop, train: 4000, validation: 128, test: 400}
sampling: {temperature: 0.7, max_new_tokens: 12, max_turns: 7, batch_size: 2048}

warm_start:
  # Stop early: labels need a policy that is still often wrong. Samples are no guide to that here,
  # since greedy decoding can be 94% right while they are 19% right.
  greedy: true
  target_accuracy: 0.6
  eval_every: 10 # accuracy can rise by fifty points in 20 updates
  epochs: 12
  lr: 2.0e-3
  warmup: 0.03
  schedule: constant

label: {problems: 1200, samples: 4, rollouts: 4}

train:
  head: {kind: likelihood}
  max_steps: 1000
  epochs: 20
  lr: 1.5e-3

evaluate: {baseline: false}

selfplay:
  rounds: 1
  updates: 30
  problems: 16
  passes: 3
  lr: 4.0e-4
  warmup: 0.1
  schedule: linear
  kl: 0
  retrain_updates: 0
