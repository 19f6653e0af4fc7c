from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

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
    with pytest.raises(InputError, match="cannot continue"):
        generate(chat=True)


def test_one_of_several_models_must_be_named(generate, model_server):
    model_server.models = ["a", "b"]
    with pytest.raises(InputError, match="the models a, b"):
        generate()
    generate(model="b")
    assert model_server.requests[0]["model"] == "b"
