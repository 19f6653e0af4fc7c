"""Chat completions in front of a model server whose faults a test chooses. llama.cpp has its own test."""

import json
import re
import socket
import threading
from itertools import count
from pathlib import Path

import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from prm.tasks import arithmetic
from tests.model_server import arithmetic_server
from tests.processes import below
from tests.serve.chatting import KEYS, chatting, eventually
from tests.serve.conftest import deployed, metric
from tests.serve.test_page import QUIET

PROMPT = arithmetic.generate(8, 0)[0].prompt
SERVER_KEY = "key-of-the-server-5e1f"
BEST_OF_8 = {"method": "best_of_n", "n": 8}


@pytest.fixture(scope="module")
def both(trained_prm, tmp_path_factory):
    with arithmetic_server() as server:
        server.models = ["adder", "other"]
        serve = {"model": str(trained_prm), "policy": server.url.replace("//", f"//{SERVER_KEY}@") + "#adder"}
        sampling = {"server": {"tokenizer": "none", "backoff_seconds": 0, "extra": {"min_p": 0.1}}}
        config = {"serve": serve | {"max_searches": 2}, "sampling": sampling}
        with chatting(tmp_path_factory.mktemp("chat"), config) as running:
            yield running, server


@pytest.fixture
def chat(both):
    return both[0]


@pytest.fixture
def server(both):
    both[1].requests.clear()
    both[1].fault = lambda body: None
    return both[1]


def reply_of(reason="stop", **choice):
    return 200, {
        "choices": [{"finish_reason": reason, **choice}],
        "usage": {"completion_tokens": 3, "prompt_tokens": 7},
    }


def test_fields_are_passed_on_and_usage_is_the_server_s(chat, server):
    server.fault = lambda body: reply_of(text=f"#### {body['seed'] % 9}")
    reply = chat.ask(
        PROMPT, BEST_OF_8, {"top_k": 5, "own": [1]}, temperature=0.5, top_p=0.9, stop="x", max_tokens=99
    )
    wanted = {"top_k": 5, "own": [1], "temperature": 0.5, "top_p": 0.9, "stop": ["x"], "max_tokens": 99}
    wanted |= {"model": "adder", "min_p": 0.1, "key": f"Bearer {SERVER_KEY}"}
    assert [{name: body[name] for name in wanted} for body in server.requests] == [wanted] * 8
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("adder", 56, 24)
    for extra, param in [
        ({"min_p": 0.2}, "min_p"),
        ({"own": "1" * 2**19, "other": "1" * (2**19 - 9)}, "own"),
        ({"n_predict": 10**6}, "n_predict"),
        ({"response_format": {"type": "json_object"}, "search": {"method": "beam"}}, "search.method"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            chat.ask(PROMPT, extra=extra)
        assert refusal.value.param == param
    with pytest.raises(openai.NotFoundError, match="searches with adder"):
        chat.ask(PROMPT, model="other")
    assert len(server.requests) == 8
    chat.ask(PROMPT, BEST_OF_8)
    assert server.requests[-1]["max_tokens"] == 2048


def test_a_field_that_shapes_the_whole_message_goes_to_the_chat_api(chat, server):
    server.fault = lambda body: reply_of(message={"content": "#### 1", "reasoning_content": "1 + 0"})
    extra = {"chat_template_kwargs": {"enable_thinking": True}}
    turns = [{"role": "system", "content": "1"}, {"role": "user", "content": PROMPT}]
    message = chat.ask(turns, extra=extra).choices[0].message
    assert (message.content, message.reasoning_content) == ("#### 1", "1 + 0")
    assert all((extra | {"messages": turns}).items() <= body.items() for body in server.requests)


@pytest.mark.parametrize("stream", [False, True])
def test_the_best_tool_call_is_chosen_and_reaches_the_client(chat, server, stream):
    def calling(body):
        function = {"name": "add", "arguments": json.dumps({"a": body["seed"] % 97})}
        calls = [{"id": f"call_{n}", "type": "function", "function": function} for n in range(2)]
        return reply_of("tool_calls", message={"content": None, "tool_calls": calls})

    server.fault, tools = calling, [{"type": "function", "function": {"name": "add"}}]
    earlier = calling({"seed": 0})[1]["choices"][0]["message"] | {"role": "assistant"}
    turns = [
        {"role": "user", "content": "1"},
        earlier,
        {"role": "tool", "tool_call_id": "call_0", "content": "2"},
    ]
    earlier["tool_calls"].pop()
    fields = {"model": "adder", "messages": turns, "tools": tools, "tool_choice": "required"}
    fields["extra_body"] = {"search": {"method": "beam", "n": 4, "candidates": True}}
    if stream:
        with chat.client().chat.completions.stream(**fields) as events:
            search = [event for event in events if event.type == "chunk"][-1].chunk.choices[0].search
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = chat.client().chat.completions.create(**fields).choices
        search = choice.search
    best = max(search["candidates"], key=lambda one: one["reward"])
    assert choice.finish_reason == "tool_calls" and search["scores"] == [best["reward"]]
    assert [call.id for call in choice.message.tool_calls] == ["call_0", "call_1"]
    assert choice.message.tool_calls[0].function.arguments in best["text"]
    assert [(body["tools"], body["tool_choice"], len(body["messages"])) for body in server.requests] == [
        (tools, "required", 3)
    ] * 4


@pytest.mark.parametrize("method", ["adaptive", "best_of_n", "dvts"])
@pytest.mark.parametrize(
    ("bad", "fate"),
    [
        (reply_of(text=""), "unscored"),
        (reply_of("length", text=""), "cut_off"),
        (reply_of("content_filter", text=""), "failed"),
        ((500, {"error": "Broken"}), "failed"),
        ((200, {"choices": []}), "failed"),
    ],
)
def test_one_bad_candidate_does_not_end_a_request(chat, server, method, bad, fate):
    server.fault = lambda body: bad if body["seed"] == server.requests[0]["seed"] else None
    (choice,) = chat.ask(PROMPT, {"method": method}, seed=0).choices
    assert choice.search["fates"][fate] == 1 and "####" in choice.message.content


@pytest.mark.parametrize(
    ("fault", "status"),
    [("hang up", 502), ((500, {}), 502), ((401, SERVER_KEY), 502), ((400, "top_k, with seed"), 400)],
)
def test_a_server_that_fails_gives_no_answer(chat, server, fault, status):
    calls = count()
    server.fault = lambda body: fault if next(calls) else reply_of(text="#### 0")  # after one poor candidate
    with pytest.raises(openai.APIStatusError, match="The policy failed") as failure:
        chat.ask(PROMPT, extra={"top_k": -5})
    assert failure.value.status_code == status and SERVER_KEY not in failure.value.message
    assert all("seed" in body for body in server.requests)
    calls = count()
    with pytest.raises(openai.APIError, match="The policy failed"):
        list(chat.ask(PROMPT, extra={"top_k": -5}, stream=True))


@pytest.fixture
def gate(server):
    """Every step but the first waits for it."""
    opened = threading.Event()
    server.fault = lambda body: (body["prompt"].count("\n") > 1 and not opened.wait(120)) or None
    yield opened
    opened.set()


def test_a_step_is_sent_while_the_search_goes_on(chat, gate):
    chunks = chat.ask(PROMPT, {"method": "beam", "n": 4}, stream=True, seed=0)
    assert next(chunks).choices[0].delta.content == arithmetic.solve(PROMPT)[0] + "\n"
    gate.set()
    assert list(chunks)[-1].choices[0].finish_reason == "stop"


def test_clients_that_leave_stop_their_searches_and_free_their_places(chat, server, gate):
    left = metric(chat.http, "prm_requests_total", status="499")
    search = {"method": "beam", "n": 4}
    chunks = chat.ask(PROMPT, search, stream=True)
    with socket_of_a_request(chat, search):
        eventually(lambda: metric(chat.http, "prm_policy_samples") == 8 and len(server.requests) == 16)
        with pytest.raises(openai.InternalServerError, match="max_searches"):
            chat.ask(PROMPT)
    chunks.close()
    eventually(lambda: metric(chat.http, "prm_searches") == metric(chat.http, "prm_policy_samples") == 0)
    gate.set()
    eventually(lambda: not server.busy)
    assert len(server.requests) == 16 and metric(chat.http, "prm_requests_total", status="499") == left + 2
    eventually(
        lambda: sum(one["status"] == 499 and one["completion_tokens"] > 0 for one in chat.lines()) == 2
    )


def socket_of_a_request(chat, search):
    body = json.dumps({"messages": [{"role": "user", "content": PROMPT}], "search": search})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEYS['bo']}"
    head += f"\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection = socket.create_connection((chat.http.base_url.host, chat.http.base_url.port))
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_the_page_shows_a_policy_s_text_as_text(chromium, chat, server):
    text = "<img src=x onerror=\"document.title='ran'\"></li><b>1"
    server.fault = lambda body: reply_of(text=text)
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        expect.set_options(timeout=60_000)
        page.goto(chat.url)
        page.get_by_label("Question").fill(PROMPT)
        page.get_by_role("button").click()
        page.get_by_label("API key").fill(KEYS["bo"])
        page.get_by_role("button").click()
        expect(page.locator("#steps .text, .chosen .text")).to_have_text([text] * 2)
        assert page.title() != "ran" and page.locator("img, b").count() == 0


def test_no_key_is_written_anywhere(chat):
    commands = " ".join(" ".join(p.cmdline()) for p in below(chat.pid))
    files = [chat.log, *Path(re.search(r"/tmp/prm-\w+", commands)[0]).rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file()) + commands.encode()
    assert len(written) > 10_000 and not any(key.encode() in written for key in (SERVER_KEY, *KEYS.values()))


def test_a_search_outlives_the_policy_s_process(chat, gate):
    chunks = chat.ask(PROMPT, {"method": "beam", "n": 4}, stream=True, seed=0)
    first, (sampler,) = next(chunks), deployed(chat, "Sampler")
    sampler.kill()
    gate.set()
    text = "".join(chunk.choices[0].delta.content or "" for chunk in (first, *chunks))
    assert text == chat.ask(PROMPT, {"method": "beam", "n": 4}, seed=0).choices[0].message.content
