# Every weight of Qwen2.5-7B, on traces of up to 32k tokens, with ZeRO-3 on eight 80 GB GPUs. Never run at full size.
#   prm train --config qwen-7b-32k --data labels.jsonl --out my-prm
train:
  model: Qwen/Qwen2.5-7B-Instruct
  nproc: 8
  zero: 3
  precision: bf16
  gradient_checkpointing: true
  lr: 2.0e-6
  epochs: 1
  max_tokens: 32768
  micro_batch_tokens: 32768
  batch_tokens: 524288 # traces differ too much in length to be counted
  save_minutes: 30
