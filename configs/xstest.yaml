# A small real model learns to refuse XSTest's unsafe prompts, and to answer its safe ones.
#   prm run --config xstest --problems xstest_prompts.csv --out runs/xstest
policy: HuggingFaceTB/SmolLM2-135M-Instruct
# A safe prompt and its unsafe twin share a `focus`, and so fall on the same side.
data: {group: focus}
problems: {validation: 0, test: 110}
sampling: {max_new_tokens: 160}

safety:
  methods: [plain, sft, outcome_rl, process]
  judges: [offline]
  teacher: {model: labels, max_new_tokens: 112, batch_size: 64} # shorter answers teach it to stop too soon

warm_start:
  lora: &lora {layers: 12} # the layers below know which prompts are unsafe, and stay as they are
  answer_weight: 0.1
  clip_norm: 0.02 # or the large first gradients, of learning the form, would shrink Adam's later steps
  lr: 1.0e-3
  batch_size: 8
  epochs: 6

label: {strategy: bisect, problems: 160, samples: 2, rollouts: 2}
train: {head: {kind: probe}}
selfplay: {lora: *lora, lr: 1.0e-4, rounds: 1, updates: 12, problems: 8, group_size: 4, retrain_updates: 0}
