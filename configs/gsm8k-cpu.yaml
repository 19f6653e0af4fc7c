# The whole pipeline with a real model on real problems, sized for two cores.
policy: HuggingFaceTB/SmolLM2-135M-Instruct
problems:
  source: openai/gsm8k:main:train # or a local file: --problems train.jsonl
  max_chars: 260 # the shortest tenth or so
  test: 48
sampling: {temperature: 0.7, max_new_tokens: 112, batch_size: 64}

# Teaches the form: one step a line, `#### answer`, and then stop.
warm_start:
  lora: {rank: 16}
  lr: 1.0e-3
  batch_size: 8
  max_steps: 24

label: {problems: 160, samples: 8, rollouts: 4, skip_unsolved: true, max_per_outcome: 2}

train:
  head: {kind: likelihood, logprob: mean}
  lora: {rank: 16}
  lr: 5.0e-4
  batch_size: 8
  epochs: 2
  validation: 0.2

selfplay:
  lora: {rank: 16}
  lr: 1.0e-4
  rounds: 2
  updates: 3
  problems: 4
  label: {problems: 16, samples: 8, rollouts: 4, skip_unsolved: true, max_per_outcome: 2}
  retrain_updates: 4
