# A probe for real math, sized for two cores. `benchmarks/processbench.py` gives the files to `prm train`.
data:
  neutral: unlabelled
  # MR-GSM8K's step numbers and calculator notes, which no other model writes.
  remove: '^Step \d+: *|<<[^<>]*>>'
sampling: {split: paragraphs}

train:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  head: probe
  precision: int8
  budget: 150000
  # Many problems teach more than the late steps of a few.
  max_tokens: 384
  max_truncated: 1
