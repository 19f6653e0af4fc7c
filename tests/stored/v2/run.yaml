evaluate:
  n: 2
label:
  problems: 6
  rollouts: 2
  samples: 3
policy: ./first
problems:
  source: ./problems.jsonl
  test: 2
sampling:
  max_new_tokens: 48
selfplay:
  label:
    held_out: 2
    problems: 6
    rollouts: 2
    samples: 3
  lr: 0.001
  retrain_updates: 1
  rounds: 1
  updates: 2
train:
  head:
    kind: likelihood
  lr: 0.01
  max_steps: 3
warm_start:
  batch_size: 8
  lr: 0.02
  max_steps: 150
