"""Chat completions from a local policy, through OpenAI's own client."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from prm import Client, Scorer
from prm.searching.branches import Branch
from prm.searching.methods import METHODS
from prm.tasks import arithmetic
from prm_recipes.recipe import Recipe
from prm_serve.chat.reply import Speech
from tests.serve.chatting import ADMIN_KEY, KEYS, chatting, eventually
from tests.serve.conftest import deployed, metric
from tests.serve.test_docs import ADDRESS, ROOT, blocks
from tests.serve.test_page import QUIET

PROBLEMS = arithmetic.generate(8, 0)
PROMPT = PROBLEMS[0].prompt
ROUTE = "/v1/chat/completions"


@pytest.fixture(scope="module")
def chat(policy, trained_prm, make_prm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    shutil.copytree(trained_prm, folder / "trained")
    make_prm(folder / "untrained")
    serve = {"model": str(folder / "trained"), "policy": str(policy), "models_dir": str(folder)}
    serve |= {"max_candidates": 32, "max_completion_tokens": 100, "methods": list(METHODS.keys() - {"vote"})}
    with chatting(
        folder, {"serve": serve, "sampling": {"max_new_tokens": 48}, "search": {"n": 16}}
    ) as running:
        yield running


def streamed(chunks):
    """Each choice's text, and its last chunk."""
    texts, lasts = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + (choice.delta.content or "")
        lasts[choice.index] = choice
    return [(texts[index], lasts[index]) for index in sorted(texts)]


def test_a_reply_is_better_than_one_sample_and_carries_the_prm_s_scores(chat, trained_prm):
    def solved(search):
        def ask(seed):
            reply = chat.ask(PROBLEMS[seed % 8].prompt, search, seed=seed, client=client)
            return reply.choices[0].message.content.endswith(f"#### {PROBLEMS[seed % 8].answer}")

        with ThreadPoolExecutor(16) as pool:
            return sum(pool.map(ask, range(32)))

    client = chat.client()
    batches, traces = (metric(chat.http, f"prm_batch_traces_{part}") for part in ("count", "sum"))
    one = solved({"n": 1})
    # Each of those requests has one trace at a time, so a larger batch is of several requests.
    assert (
        metric(chat.http, "prm_batch_traces_sum") - traces
        > metric(chat.http, "prm_batch_traces_count") - batches
    )
    assert solved(None) >= one + 6

    reply = chat.ask(PROMPT, seed=0)
    (choice,), scorer = reply.choices, Scorer.load(trained_prm)
    (own,) = scorer.score([{"prompt": PROMPT, "response": choice.message.content, "finished": True}])
    assert (reply.model, choice.finish_reason, choice.message.role) == ("policy", "stop", "assistant")
    assert (choice.search["method"], choice.search["n"]) == ("adaptive", 16)
    assert [*choice.search["scores"], choice.search["reward"]] == pytest.approx(
        [*own.scores, own.reward], abs=1e-4
    )
    assert [model.id for model in client.models.list()] == ["policy", "trained"]
    assert client.models.retrieve("policy").owned_by == "stepwise-prm"


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"vote"}))
def test_a_stream_gives_what_the_whole_reply_does(chat, method):
    asked = {"search": {"method": method, "n": 8}, "seed": 3, "n": 2, "temperature": 1.5}
    whole = chat.ask(PROMPT, **asked)
    chunks = list(chat.ask(PROMPT, stream=True, stream_options={"include_usage": True}, **asked))
    assert [(text, last.finish_reason, last.search["fates"]) for text, last in streamed(chunks)] == [
        (one.message.content, one.finish_reason, one.search["fates"]) for one in whole.choices
    ]
    assert len(whole.choices) == 2 and chunks[-1].usage == whole.usage and not chunks[-1].choices


def test_seeds_temperature_and_earlier_turns(chat):
    def said(prompt=PROMPT, **fields):
        reply = chat.ask(prompt, {"n": 1}, **{"temperature": 3, "n": 3} | fields)
        return [choice.message.content for choice in reply.choices], reply.usage.prompt_tokens

    assert (
        said(seed=1) == said(seed=1) != said(seed=2) and said() != said() and len(set(said(seed=1)[0])) == 3
    )
    assert said(temperature=0) == said(top_p=1e-6) == said(temperature=1e-44)
    assert [one.search["n"] for one in chat.ask(PROMPT, temperature=0, n=3).choices] == [1] * 3
    turns = [
        {"role": "developer", "content": [{"type": "text", "text": "1"}]},
        {"role": "user", "content": "1 + 1"},
    ]
    turns += [{"role": "assistant", "content": "#### 2"}, {"role": "user", "content": PROMPT}]
    with_turns, alone = (chat.ask(prompt, temperature=0).usage for prompt in (turns, PROMPT))
    assert with_turns.scored_tokens > alone.scored_tokens


@pytest.mark.parametrize("method", ["adaptive", "best_of_n"])
@pytest.mark.parametrize("stream", [False, True])
def test_stop_and_max_tokens(chat, method, stream):
    def said(**fields):
        reply = chat.ask(PROMPT, {"method": method}, temperature=0, stream=stream, **fields)
        text, last = streamed(reply)[0] if stream else (reply.choices[0].message.content, reply.choices[0])
        return text, last.finish_reason, last.search["reward"] > 0

    whole, *_ = said()
    assert said(stop=["nothing", "\n####"])[:2] == (whole.partition("\n####")[0], "stop")
    assert said(stop=whole[0]) == ("", "stop", False)
    short, *ending = said(max_tokens=12)
    assert "\n" in short != whole and whole.startswith(short) and ending == ["length", False]


def test_the_example_in_the_docs(chat, monkeypatch):
    (code,), names = blocks(ROOT / "docs" / "chat.md", "py"), {}
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    exec(code.replace(ADDRESS, chat.url).replace('"none"', repr(KEYS["ann"])), names)
    assert names["reply"].choices[0].search["method"] == "beam"
    team = Recipe.checked(yaml.safe_load(*blocks(ROOT / "docs" / "serving.md", "yaml"))).service
    assert (team.model, team.search.n, team.sampling.temperature) == ("my-prm", 16, 0.8)


def test_usage_counts_every_candidate(chat):
    reply = chat.ask(PROMPT, {"method": "best_of_n", "n": 5}, max_completion_tokens=3, n=2)
    assert reply.usage.completion_tokens == 30 == reply.usage.total_tokens - reply.usage.prompt_tokens
    assert reply.choices[1].search["fates"] == {"chosen": 1, "cut_off": 4}


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logprobs": True}, "logprobs"),
        ({"top_k": 5}, "top_k"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"max_tokens": 101}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 3}, "n"),
        ({"search": {"n": 33}}, "search.n"),
        ({"search": {"method": "vote"}}, "search.method"),
        ({"search": {"method": "mcts"}}, "search.method"),
        ({"search": {"m": 1}}, "search.m"),
        ({"messages": []}, "messages"),
        ({"messages": IMAGE}, "messages.0"),
        ({"messages": [{"role": "tools", "content": "[]"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "1 + " * 300}], "stream": True}, "messages"),
        ({"messages": [{"role": "user", "content": "1" * 10**6}]}, "messages"),
        ({"messages": [{"role": "user", "content": "1", "tool_call_id": "1" * 10**6}]}, "messages"),
        ({"tools": TOOLS * 999}, "tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(chat, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat.ask(PROMPT, extra=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert param in refusal.value.body["message"]


def test_other_errors_have_openai_s_form_too(chat, http):
    with pytest.raises(openai.AuthenticationError, match="key is missing or wrong") as refusal:
        chat.ask(PROMPT, client=chat.client("wrong"))
    assert refusal.value.code == "invalid_api_key"
    half = json.dumps({"messages": [{"role": "user", "content": "\ud800"}]})
    for body in ("{", "[]", "[" * 99, half, half.replace('"\\ud800"}]', '"1"}], "\\ud800": NaN')):
        reply = chat.http.post(ROUTE, content=body, headers={"Content-Type": "application/json"})
        assert reply.status_code == 400 and reply.json()["error"]["message"], body
    without = http.post(ROUTE, json={"messages": [{"role": "user", "content": "1"}]})
    assert without.status_code == 404 and "--policy" in without.json()["error"]["message"]
    usual = {"logprobs": False, "presence_penalty": 0, "user": "me", "top_p": 1, "stop": None, "tools": []}
    assert chat.ask(PROMPT, extra=usual).choices[0].message.content


def test_each_key_has_its_own_usage_in_the_log_and_the_metrics(chat):
    replies = [chat.ask(PROMPT, client=chat.client(KEYS["bo"])) for _ in range(2)]
    chat.ask(PROMPT)
    eventually(lambda: sum(line.get("key") == "bo" for line in chat.lines()) == 2)
    logged = [line for line in chat.lines() if line.get("key") == "bo"]
    assert [(one["prompt_tokens"], one["completion_tokens"], one["tokens"]) for one in logged] == [
        (one.usage.prompt_tokens, one.usage.completion_tokens, one.usage.scored_tokens) for one in replies
    ]
    assert metric(chat.http, "prm_key_requests_total", key="bo", route=ROUTE, status="200") == 2
    counted = metric(chat.http, "prm_key_tokens_total", key="bo", kind="completion")
    assert counted == sum(one.usage.completion_tokens for one in replies)
    shown = chat.log.read_text() + chat.http.get("/metrics").text
    assert not any(secret in shown for secret in (*KEYS.values(), PROMPT))


def test_while_the_policy_is_stuck_scoring_goes_on_and_a_search_keeps_its_prm_through_a_swap(chat):
    (sampler,) = deployed(chat, "Sampler")
    with ThreadPoolExecutor(2) as pool, Client(chat.url, api_key=KEYS["ann"], admin_key=ADMIN_KEY) as client:
        first = client.info().model_version
        sampler.suspend()
        try:
            asking = pool.submit(chat.ask, PROMPT)
            eventually(lambda: metric(chat.http, "prm_searches") == 1)
            swapping = pool.submit(client.swap, "untrained")
            eventually(lambda: client.score([{"prompt": "1", "steps": ["1"]}]).model_version != first)
        finally:
            sampler.resume()
        assert asking.result().choices[0].search["model_version"] == first != swapping.result()
        client.swap("trained")


@pytest.mark.parametrize(
    ("texts", "opened", "parts"),
    [
        (
            ["<think>\na\n", "<think>\na\nb\n</think>\n\nc\n", "<think>\na\nb\n</think>\n\nc\nd"],
            False,
            ["a\nb", "c\nd"],
        ),
        (["a\n", "a\n</think>\nc"], True, ["a", "c"]),
        (["a\n", "a\n</think>\nc"], False, ["", "a\n</think>\nc"]),
    ],
)
def test_thinking_is_sent_apart(texts, opened, parts):
    speech, branches, pieces = Speech(()), [], []
    for number, text in enumerate(texts, 1):
        branches.insert(
            0, Branch(None, text, thinking=opened and "</" not in text, opened=opened, number=number)
        )
        pieces += speech.deltas(branches, ended=number == len(texts))
    assert [
        "".join(piece.get(name, "") for piece in pieces) for name in ("reasoning_content", "content")
    ] == parts


def test_the_page_shows_a_search(chromium, chat):
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        expect.set_options(timeout=60_000)
        page.goto(chat.url)
        page.get_by_label("Question").fill(PROMPT)
        page.get_by_label("Method").select_option("rebase")
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("API key")
        page.get_by_label("API key").fill(KEYS["ann"])
        page.get_by_label("Method").select_option("beam")
        for _ in range(10):  # the page sends no seed, and now and then a beam drops nothing
            with page.expect_response(f"{chat.url}{ROUTE}") as response:
                page.get_by_role("button").click()
            (choice,) = response.value.json()["choices"]
            found, candidates = choice["search"], choice["search"]["candidates"]
            if dropped := [one for one in candidates if one["fate"] == "dropped"]:
                break

        expect(page.locator("#steps .text")).to_have_text(choice["message"]["content"].splitlines())
        expect(page.locator("#steps .score")).to_have_text([f"{score:.3f}" for score in found["scores"]])
        expect(page.locator("#candidates .fate")).to_have_text(
            [one["fate"].replace("_", " ") for one in candidates]
        )
        expect(page.locator(".dropped .text")).to_have_text([one["text"].strip() for one in dropped])
        expect(page.locator(".dropped .score")).to_have_text([f"{one['scores'][-1]:.3f}" for one in dropped])
        chosen = "".join(one["text"] for one in candidates if one["fate"] == "chosen")
        assert dropped and chosen == choice["message"]["content"] and found["method"] == "beam"
        if picture := os.environ.get("PRM_SEARCH_PICTURE"):
            page.screenshot(path=picture, full_page=True)
        page.set_viewport_size({"width": 360, "height": 700})
        widths = page.locator("#candidates .text").evaluate_all("all => all.map(one => one.offsetWidth)")
        assert min(widths) > 250 and page.evaluate("document.documentElement.scrollWidth") == 360

        page.get_by_label("Question").fill("1 + " * 300)
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("reads at most 256")
        assert page.locator("li").count() == 0
