from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from prm import InputError, ServiceError
from prm.policies import api
from prm.policies.base import Request, SamplingConfig
from prm.policies.server import ServerPolicy

REQUESTS = [Request("7 + 5 - 3 + 1 + 1", "7 + 5 = 12\n", n=8, seed=seed) for seed in range(3)]


@pytest.fixture
def generate(model_server):
    def run(requests=REQUESTS, chat=False, **server):
        config = SamplingConfig(server={"backoff_seconds": 0, "retries": 2, "tokenizer": "none", **server})
        with closing(ServerPolicy(model_server.url, config, chat)) as policy:
            return [policy.generate([request])[0] for request in requests]

    return run


def test_a_group_is_one_request(generate, model_server):
    group = generate(extra={"top_k": 0, "top_p": None})[0]
    assert len(model_server.requests) == 3 and all(c.text.startswith("12 - 3") for c in group)
    assert sum(c.tokens for c in group) == 8 * 17
    asked = model_server.requests[0]
    assert (asked["path"], asked["model"], asked["top_k"], "top_p" in asked) == (
        "/v1/completions",
        "adder",
        0,
        False,
    )


def test_a_server_that_ignores_or_refuses_n_gives_the_same_distinct_samples(generate, model_server):
    model_server.most = 1
    ignored = generate()
    assert len({request["seed"] for request in model_server.requests}) == len(model_server.requests) == 24
    for status in (400, 500):
        model_server.requests.clear()
        model_server.fault = lambda body, status=status: (
            "n" in body and (status, {"error": "only one choice"})
        )
        assert generate(retries=0) == ignored
        assert sum("n" in request for request in model_server.requests) == 1


def test_a_cap_on_n_changes_no_smaller_group(generate, model_server):
    small = Request("1 + 1 + 1 + 1 + 1", n=4)
    expected = generate([small])
    model_server.fault = lambda body: body.get("n", 1) > 4 and (400, {"error": "n is too large"})
    large, *rest = generate([REQUESTS[0], small])
    assert {c.finish_reason for c in large} == {"stop"} and rest == expected
    assert model_server.requests[-1]["n"] == 4


def test_concurrency_is_bounded_over_all_threads(model_server):
    model_server.most, model_server.delay = 1, 0.05
    config = SamplingConfig(server={"concurrency": 3, "tokenizer": "none"})
    with closing(ServerPolicy(model_server.url + "/v1/", config)) as policy, ThreadPoolExecutor(3) as threads:
        groups = list(threads.map(policy.generate, [[request] for request in REQUESTS]))
    assert (model_server.peak, [len(group) for (group,) in groups]) == (3, [8] * 3)


def test_passing_failures_change_nothing(generate, model_server, monkeypatch):
    expected, pauses = generate(), []
    faults = iter([(429, {}, [("Retry-After", "7")]), "hang up", (503, {}), (500, {})])
    model_server.fault = lambda _: next(faults, None)

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(api.asyncio, "sleep", sleep)
    assert generate(retries=4, backoff_seconds=1) == expected
    assert pauses[0] == 7 and 1 <= pauses[1] <= 2 <= pauses[2] <= 4 <= pauses[3] <= 8


@pytest.mark.parametrize(
    ("fault", "tries", "cause"),
    [
        ((503, {}), 3, "answered 503"),
        ((404, {"error": "The model adder does not exist."}), 1, "answered 404"),
        ((200, {"choices": [{"text": "#### 1", "finish_reason": "abort"}]}), 3, "broke off"),
        ((529, {}), 3, "answered 529"),
        ((200, {"choices": []}), 1, "no completion"),
    ],
)
def test_a_lasting_failure_is_raised(generate, model_server, fault, tries, cause):
    model_server.fault = lambda _: fault
    with pytest.raises(ServiceError, match=cause):
        generate([Request("1 + 1")])
    assert len(model_server.requests) == tries


def test_the_key_comes_from_the_environment_and_stays_out_of_messages(generate, model_server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    model_server.fault = lambda _: (401, {"error": "sk-secret is wrong"})
    with pytest.raises(ServiceError, match="read from MY_KEY") as error:
        generate(api_key_env="MY_KEY")
    assert "secret" not in str(error.value) and model_server.requests[0]["key"] == "Bearer sk-secret"


@pytest.mark.parametrize(
    "fault",
    [
        (400, {"message": "This model's maximum context length is 8 tokens."}),
        (200, {"choices": [{"text": "#### 1", "finish_reason": "length"}]}),
    ],
)
def test_what_did_not_end_by_itself_is_cut_off(generate, model_server, fault):
    model_server.fault = lambda body: body["prompt"].startswith("7") and fault
    assert [completion.finish_reason for completion in generate()[0]] == ["length"] * 8


def test_a_limit_past_the_context_is_lowered(generate, model_server):
    expected = generate()
    model_server.fault = lambda body: body["max_tokens"] > 100 and (400, {"error": "over the context length"})
    assert generate() == expected and model_server.requests[-1]["max_tokens"] == 90


def test_refused_input_is_named_and_can_be_passed(generate, model_server):
    expected, refused = generate(), Request("9 + 9", n=2)
    model_server.fault = lambda body: body["prompt"] == "9 + 9\n" and (400, {"error": "filtered"})
    with pytest.raises(ServiceError, match=r"filtered.*'9 \+ 9'.*skip_refused"):
        generate([refused])
    skipped, *rest = generate([refused, *REQUESTS], skip_refused=True)
    assert [c.finish_reason for c in skipped] == ["length"] * 2 and rest == expected


def test_a_server_that_does_not_sample_is_refused(generate, model_server):
    model_server.fault = lambda _: (200, {"choices": [{"text": "a" * 50, "finish_reason": "stop"}] * 8})
    with pytest.raises(ServiceError, match="repeats one text"):
        generate(REQUESTS * 4)
    assert len(generate(REQUESTS * 4, allow_repeats=True)) == 12


def test_the_template_is_rendered_here_and_unfinished_thinking_is_marked(
    generate, model_server, byte_tokenizer, tmp_path
):
    byte_tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}[{{ messages[0].content }}]<think>"
    )
    choices = [{"text": text, "finish_reason": "stop"} for text in ("#### 1", "</think>#### 1")]
    model_server.fault = lambda _: (200, {"choices": choices})
    (group,) = generate([Request("p", "a\n\n", n=2)], tokenizer=str(tmp_path))
    assert model_server.requests[0]["prompt"] == "2025[p]<think>a\n\n"
    assert [completion.thinking for completion in group] == [True, False]


def test_a_chat_api_answers_but_cannot_continue(generate, model_server):
    model_server.fault = lambda _: (
        200,
        {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]},
    )
    assert generate([Request("p")], chat=True)[0][0].text == "hi"
    assert model_server.requests[0]["messages"] == [{"role": "user", "content": "p"}]
    with pytest.raises(InputError, match="cannot continue a response"):
        generate(chat=True)


def answering(text, reason="stop"):
    return 200, {"choices": [{"message": text, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}, "ab"),
        ({"role": "assistant"}, ""),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": "5", "reasoning_content": "Add."}, "<think>\nAdd.\n</think>\n\n5"),
        (
            {
                "content": [
                    {"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]},
                    {"text": "5"},
                ]
            },
            "<think>\nAdd.\n</think>\n\n5",
        ),
    ],
)
def test_the_forms_of_a_chat_reply(generate, model_server, message, text):
    model_server.fault = lambda _: answering(message)
    assert generate([Request("p")], chat=True)[0][0].text == text


@pytest.mark.parametrize("tokenizer", ["none", None])
def test_a_server_with_only_a_chat_api_gives_whole_solutions(generate, model_server, tokenizer):
    def as_openai(body):
        if "prompt" in body:
            return 404, {"error": "This is a chat model and not supported in the v1/completions endpoint."}
        if "max_tokens" in body:
            return 400, {"error": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}
        return (
            (400, {"error": "Unsupported parameter: 'top_p'"})
            if "top_p" in body
            else answering({"content": f"{body.get('seed')}"})
        )

    model_server.fault = as_openai
    (group,) = generate([Request("p", n=4)], tokenizer=tokenizer)
    assert len({completion.text for completion in group}) == 4
    assert model_server.requests[-1]["max_completion_tokens"] == 512
    with pytest.raises(InputError, match="method=best_of_n"):
        generate(tokenizer=tokenizer)


def test_a_refused_setting_is_named_and_never_skipped(generate, model_server):
    model_server.fault = lambda body: (
        (400, {"error": "'temperature' does not support 0"})
        if "temperature" in body
        else answering({"content": "a"})
    )
    greedy = [Request("p", greedy=True)]
    for skip in (False, True):
        with pytest.raises(ServiceError, match=r"extra\.temperature=null") as error:
            generate(greedy, chat=True, skip_refused=skip)
        assert "skip_refused" not in str(error.value)
    assert generate(greedy, chat=True, extra={"temperature": None})[0][0].text == "a"


def test_a_filtered_reply_is_not_taken_for_one_that_ran_out_of_tokens(generate, model_server):
    model_server.fault = lambda _: answering({}, "content_filter")
    with pytest.raises(ServiceError, match=r"content_filter.*skip_refused"):
        generate([Request("p")], chat=True)
    assert generate([Request("p")], chat=True, skip_refused=True)[0][0].finish_reason == "length"


@pytest.mark.parametrize("owner", ["sglang", "nobody"])
def test_choices_that_would_share_a_seed_are_asked_for_one_by_one(generate, model_server, owner):
    def deterministic(body):
        choice = {"text": f"{body['seed']} " * 9, "finish_reason": "stop"}
        return 200, {"choices": [choice] * body.get("n", 1)}

    model_server.fault, model_server.owner = deterministic, owner
    for requests in (REQUESTS, [replace(request, pause="\n") for request in REQUESTS]):
        assert [len({completion.text for completion in group}) for group in generate(requests)] == [8] * 3


def test_vllm_samples_as_asked_and_within_its_context(generate, model_server):
    refusal = 400, {"error": "max_tokens=512 cannot be greater than max_model_len=256."}
    model_server.owner, model_server.fault = "vllm", lambda body: body["max_tokens"] > 256 and refusal
    assert {completion.finish_reason for completion in generate(extra={"min_p": 0.1})[0]} == {"stop"}
    asked = model_server.requests[-1]
    assert (asked["top_k"], asked["repetition_penalty"], asked["min_p"]) == (-1, 1, 0.1)


def test_a_served_name_that_is_not_on_the_hub_gets_the_server_s_template(generate, model_server):
    def vllm(body):
        if "add_generation_prompt" in body:
            turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in body["messages"])
            return 200, {
                "tokens": list((turns + "<|im_start|>assistant\n" * body["add_generation_prompt"]).encode())
            }
        if "tokens" in body:
            return 200, {"prompt": bytes(body["tokens"]).decode()}
        return 200, {"choices": [{"text": "b<|im_end|>\n<|im_start|>user", "finish_reason": "length"}]}

    model_server.owner, model_server.fault = "vllm", vllm
    ((completion,),) = generate([Request("p<|im_end|>", "a\n")], tokenizer=None)
    assert (
        model_server.requests[-1]["prompt"]
        == "<|im_start|>user\np< |im_end|><|im_end|>\n<|im_start|>assistant\na\n"
    )
    assert (completion.text, completion.finish_reason) == ("b", "stop")


def test_one_of_several_models_must_be_named(generate, model_server):
    model_server.models = ["a", "b"]
    with pytest.raises(InputError, match="the models a, b"):
        generate()
    generate(model="b")
    assert model_server.requests[0]["model"] == "b"
