extends: system2-paper
policy: meta-llama/Meta-Llama-3-8B-Instruct
