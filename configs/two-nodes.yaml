# Every weight of Qwen2.5-7B on two nodes of eight GPUs, which share --out. Never run at full size.
#   deepspeed --hostfile hosts --module prm_cli train --config two-nodes --data labels.jsonl --out /shared/my-prm
train:
  model: Qwen/Qwen2.5-7B-Instruct
  zero: 2 # stage 3 would send the weights between the nodes in every pass
  precision: bf16
  gradient_checkpointing: true
  lr: 2.0e-6
  epochs: 1
  batch_size: 512
  max_tokens: 8192
  micro_batch_tokens: 16384
  save_minutes: 30
