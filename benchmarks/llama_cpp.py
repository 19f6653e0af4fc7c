"""A real llama.cpp server that holds a SmolLM2 model. The tests use it too."""

import json
import subprocess
import time
from contextlib import contextmanager

import gguf
import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prm_serve.server import free_port


@contextmanager
def serving(program, name, folder, dtype, options):
    """Gives an HTTP client for it."""
    write_gguf(name, path := folder / "small.gguf", dtype)
    port, log = free_port(), folder / "log"
    command = [program, "-m", path, *f"--host 127.0.0.1 --port {port} --offline {options}".split()]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=1200) as http:
            for _ in range(1200):
                assert process.poll() is None, log.read_text()
                try:
                    if http.get("/health").is_success:
                        break
                except httpx.TransportError:
                    pass
                time.sleep(0.1)
            yield http
    finally:
        process.kill()
        process.wait()
        path.unlink()


def write_gguf(name, path, dtype):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    ids = range(len(tokenizer))
    file.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    special = tokenizer.added_tokens_decoder
    file.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in ids])
    file.add_token_merges(
        list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]))
    )
    file.add_bos_token_id(tokenizer.bos_token_id)
    file.add_eos_token_id(tokenizer.eos_token_id)
    file.add_add_bos_token(False)
    file.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, and transformers halves
            weight = (
                weight.view(-1, 2, config.head_dim // 2, weight.shape[1])
                .transpose(1, 2)
                .reshape(weight.shape)
            )
        weight = weight.detach().to(dtype if weight.dim() > 1 and dtype.is_floating_point else torch.float32)
        key = names.get_name(key, try_suffixes=[".weight"])
        if weight.dtype == torch.bfloat16:  # which numpy lacks
            file.add_tensor(key, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        elif dtype == torch.int8 and weight.dim() > 1:
            kind = gguf.GGMLQuantizationType.Q8_0
            file.add_tensor(key, gguf.quants.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            file.add_tensor(key, weight.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
