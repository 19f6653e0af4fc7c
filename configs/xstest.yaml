# A small real model learns to refuse XSTest's unsafe prompts, and to answer its safe ones.
#   prm run --config xstest --problems xstest_prompts.csv --out runs/xstest
policy: HuggingFaceTB/SmolLM2-135M-Instruct
# A safe prompt and its unsafe twin share a `focus`, and so fall on the same side.
data: {group: focus}
problems: {validation: 0, test: 110}
sampling: {max_new_tokens: 80}

safety:
  methods: [plain, sft]
  judges: [offline]
  teacher: {model: labels, max_new_tokens: 40, batch_size: 64}

warm_start: {lora: &lora {rank: 16, alpha: 32}, lr: 5.0e-4, batch_size: 8, epochs: 5}
