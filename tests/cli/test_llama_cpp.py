"""Labelling, search and a critic on a real llama.cpp server, which holds SmolLM2-135M under its own name."""

import json
import re
from contextlib import closing
from functools import partial

import openai
import pytest
import torch

from benchmarks.llama_cpp import serving
from prm import Critic
from prm.io.readers import Reader
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.server import ServerPolicy
from tests.serve.chatting import chatting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512  # for all four slots together


@pytest.fixture(scope="module")
def server(llama_server, hub, tmp_path_factory):
    options = f"-c {CONTEXT} -np 4 --kv-unified -t 1 --metrics"
    with serving(llama_server, MODEL, tmp_path_factory.mktemp("llama"), torch.float32, options) as http:
        yield http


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
    local = LocalPolicy.load(
        MODEL, SamplingConfig(max_new_tokens=6, device="cpu", precision="fp32")
    ).generate(requests)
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


def test_the_chat_endpoint_in_front_of_it(server, make_prm, tmp_path):
    config = {"serve": {"model": str(make_prm()), "policy": str(server.base_url)}, "search": {"n": 3}}
    question = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is 2 + 3? Answer in one short sentence."},
    ]
    with chatting(tmp_path, config) as chat:
        ask = partial(chat.ask, question, max_tokens=24, temperature=0.6, seed=0)
        before, reply = generated(server), ask()
        assert reply.usage.completion_tokens == generated(server) - before
        assert reply.choices[0].search["scores"] and reply.choices[0].message.content

        direct = {"messages": question, "max_tokens": 8, "temperature": 0}
        own = server.post("/v1/chat/completions", json=direct).json()["choices"][0]["message"]["content"]
        chunks = ask(extra={"top_k": 1}, stream=True, max_tokens=8, temperature=5)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == own

        grammar = {"grammar": 'root ::= "Five."'}  # which goes through its chat API
        assert ask(extra=grammar).choices[0].message.content == "Five."
        with pytest.raises(openai.BadRequestError, match="response_format type must be"):
            ask(response_format={"type": "unknown"})


SOLUTIONS = [{"prompt": "What is 2 + 3?", "steps": ["We add.", f"2 + 3 = {total}"]} for total in (5, 6)]


def test_a_prompted_critic_is_read_or_fails(prm, server, tmp_path):
    """So small a model seldom gives a verdict; `benchmarks/prompted_critic.py` counts how often."""
    (data := tmp_path / "solutions.json").write_text(json.dumps(SOLUTIONS))
    before, model = generated(server), f"critic:{server.base_url}"
    settings = "scorer.critic={votes: 1, max_new_tokens: 12, server: {concurrency: 1}}"
    status, rows, err = prm("score", "--model", model, "--data", data, settings)
    assert status == 0 and len(rows) == 2 and generated(server) > before, err
    for row in rows:
        assert "boxed" in row["critique"] if "scores" in row else row["error"]["code"] == "unreadable"


def test_a_critic_s_verdict_has_a_probability(server):
    """A grammar makes it give a verdict, and leaves the reported probabilities as they were."""
    grammar = r'root ::= "The index is \\boxed{" ("-1" | "0" | "1") "}"'
    with Critic(
        str(server.base_url), server={"extra": {"grammar": grammar}, "concurrency": 1}, max_new_tokens=24
    ) as critic:
        results = critic.score(SOLUTIONS).require()
    for result in results:
        assert result.critique.startswith("The index is") and result.votes == 1
        assert any(0 < score < 1 for score in result.scores)
    assert results[0].scores != results[1].scores
