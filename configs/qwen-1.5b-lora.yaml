# A PRM from Qwen2.5-1.5B with LoRA, on one GPU. Never run at full size.
#   prm train --config qwen-1.5b-lora --data labels.jsonl --out my-prm
train:
  model: Qwen/Qwen2.5-1.5B-Instruct
  lora: {rank: 32, alpha: 64}
  lr: 1.0e-4
  batch_size: 64
  epochs: 1
  max_tokens: 4096
  micro_batch_tokens: 8192
  gradient_checkpointing: true
