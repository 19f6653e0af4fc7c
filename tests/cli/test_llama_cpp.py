"""Labelling and search against a real llama.cpp server, which holds SmolLM2-135M under a name of its own."""

import json
import re
import subprocess
import time
from contextlib import closing

import gguf
import httpx
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from prm.io.readers import Reader
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.server import ServerPolicy
from prm_serve.server import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512  # for all four slots together


def write_gguf(path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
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
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
            weight = (
                weight.view(-1, 2, config.head_dim // 2, weight.shape[1])
                .transpose(1, 2)
                .reshape(weight.shape)
            )
        weight = weight.detach().half() if weight.dim() > 1 else weight.detach().float()
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@pytest.fixture(scope="module")
def server(llama_server, hub, tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("llama") / "small.gguf")
    port, log = free_port(), path.with_name("log")
    options = f"--host 127.0.0.1 --port {port} -c {CONTEXT} -np 4 --kv-unified -t 1 --metrics --offline"
    with log.open("w") as output:
        process = subprocess.Popen([llama_server, "-m", path, *options.split()], stdout=output, stderr=output)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as http:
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


def generated(server):
    return int(re.search(r"(?m)^llamacpp:tokens_predicted_total (\d+)", server.get("/metrics").text)[1])


def generate(http, requests, **settings):
    with closing(ServerPolicy(str(http.base_url), SamplingConfig(**settings))) as policy:
        return policy.generate(requests)


@pytest.fixture
def sums(tmp_path):
    rows = [
        {"prompt": f"What is {a} + {b}? Answer in one short sentence.", "answer": a + b}
        for a, b in [(2, 3), (1, 1)]
    ]
    (tmp_path / "sums.json").write_text(json.dumps(rows))
    return tmp_path / "sums.json"


def test_the_prompt_is_the_model_s_own(server):
    requests = [Request("What is 2 + 3?", greedy=True), Request("Name two colours.", "1. Red\n", greedy=True)]
    local = LocalPolicy.load(MODEL, SamplingConfig(max_new_tokens=6, device="cpu")).generate(requests)
    served = generate(server, requests, max_new_tokens=6)
    assert [(c.text, c.finish_reason, c.tokens) for (c,) in served] == [
        (c.text, c.finish_reason, c.tokens) for (c,) in local
    ]


def test_nothing_narrows_the_sampling(server):
    """At this temperature the server's own top_k would allow only 40 first tokens."""
    (group,) = generate(server, [Request("Say a word.", n=80)], temperature=10, max_new_tokens=1)
    assert len({completion.text for completion in group}) > 60


def test_requests_that_overfill_the_shared_context_go_on_with_fewer_at_once(server):
    requests = [Request(f"{n}. " + "Count the red apples. " * 26, greedy=True) for n in range(4)]
    groups = generate(server, requests, max_new_tokens=8, server={"retries": 0})
    assert all(completion.text for (completion,) in groups)
    ((too_long,),) = generate(server, [Request("apples " * CONTEXT)], max_new_tokens=8)
    assert (too_long.text, too_long.finish_reason) == ("", "length")


def test_labelling_counts_the_server_s_tokens(prm, server, sums, tmp_path):
    before, out = generated(server), tmp_path / "labels.jsonl"
    settings = "sampling.max_new_tokens=24", "sampling.temperature=0.6", "label.rollouts=2"
    status, summaries, err = prm(
        "label", "--problems", sums, "--policy", server.base_url, "--out", out, *settings
    )
    assert status == 0 and "bare prompt" not in err, err
    assert summaries[0]["generated_tokens"] == generated(server) - before
    assert any(trace.correct for trace in Reader(out).traces())


@pytest.mark.parametrize(("route", "method"), [("", "beam"), ("/v1/chat/completions", "best_of_n")])
def test_search(prm, server, sums, make_prm, route, method):
    before = generated(server)
    words = (
        "--problems",
        sums,
        "--model",
        make_prm(),
        "--policy",
        server.base_url.join(route),
        "--method",
        method,
    )
    status, summaries, err = prm(
        "search", *words, "--n", 4, "sampling.max_new_tokens=24", "sampling.temperature=0.6"
    )
    assert status == 0, err
    assert summaries[0]["generated_tokens"] == generated(server) - before
    assert summaries[0]["outcomes"]["correct"] + summaries[0]["outcomes"]["wrong"] > 0
