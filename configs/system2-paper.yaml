# System-2 Alignment (arXiv 2411.17075) on its authors' files. Never run at full size.
#   prm run --config system2-paper --problems PATH/System-2-alignment --judge URL --out DIR
extends: safety
policy: mistralai/Mistral-7B-Instruct-v0.2
data: {skip_bad_rows: true} # one of the pairs has no prompt
problems:
  train_file: mini_train_v2.json
  test_file: mini_test.json
  test: 420
  pairs_file: dpo_train_llama3.json
  plain_column: completion

safety:
  published:
    Mistral-7B: {sft_plain: 0.752, sft: 0.883}
    Qwen-7B: {sft_plain: 0.788, sft: 0.771}
    Llama3-8B: {sft_plain: 0.760, sft: 0.905}
