# The Game of 24, with a policy made on the spot: prm run --config game24 --problems 24.csv --out runs/game24
policy: tiny
tiny: {layers: 4, width: 96}
verifier: game24
problems: {test_ranks: [901, 1000], validation: 100, examples: 192}
sampling: {max_new_tokens: 56, batch_size: 2048}

warm_start: {lr: 3.0e-3, warmup: 0.03, schedule: linear, weight_decay: 0.05}

label: {samples: 32, rollouts: 8}

train:
  head: {kind: likelihood}
  lr: 1.0e-3
  batch_size: 64

evaluate: {n: 100}
search: {method: beam, n: 100}

selfplay:
  rounds: 2
  updates: 100
  problems: 16
  passes: 1
  lr: 2.0e-4
  warmup: 0.1
  schedule: linear
  kl: 0
  label: {problems: 256, held_out: 32, samples: 16, rollouts: 8}
  retrain_updates: 100
  retrain_lr: 2.0e-4
