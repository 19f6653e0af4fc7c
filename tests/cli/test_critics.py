"""A critic in each command, and the path that trains one."""

import json
import random
import re

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from prm import Client, Critic, ServiceError, Trace
from prm.io.files import write_records
from prm.tasks import arithmetic
from prm_serve.background import background_service
from prm_serve.config import ServeConfig
from tests.cli.words import instead
from tests.critics import asked, choice, honest
from tests.serve.test_page import QUIET
from tests.train.runs import metrics

KEY = "sk-0b5f-secret"
SHOWN = "I did &lt;b&gt;every&lt;/b&gt; sum"


@pytest.fixture
def labels(toy_traces, tmp_path):
    write_records(path := tmp_path / "labels.jsonl", toy_traces[:16])
    return path


@pytest.fixture
def candidates(tmp_path):
    pools = [
        Trace.of(one, response=text)
        for one in arithmetic.generate(3, 0)
        for text in ("#### 99", one.solution.partition("\n")[0], one.solution)
    ]
    write_records(path := tmp_path / "candidates.jsonl", pools)
    return path


def keyed(chat):
    """Its server repeats the key in every reply."""
    chat.says = lambda body: f"Hello, {KEY}. {honest(body)}"
    return chat.critic.replace("//", f"//{KEY}@")


def test_scores_and_reports_have_the_reasoning_and_no_key(
    prm, chat, labels, candidates, toy_traces, tmp_path
):
    model, report = ("--model", keyed(chat), "--votes", 1), tmp_path / "report.html"
    mislabelled = toy_traces[1].model_copy(update={"labels": [True] * len(toy_traces[1].steps)})
    write_records(tmp_path / "doubtful.jsonl", [mislabelled])
    runs = [
        prm("score", *model, "--data", labels),
        prm("eval", *model, "--data", labels, "--report", report),
        prm("eval", *model, "--data", candidates, "--gaming", "--report", tmp_path / "pools.html"),
        prm("audit", *model, "--data", tmp_path / "doubtful.jsonl", "--report", tmp_path / "audit.html"),
        prm("select", *model, "--data", candidates, "--out", tmp_path / "best.jsonl"),
    ]
    assert [status for status, _, _ in runs] == [0] * 5, runs
    rows, (steps,), (pools,), (dispute,), (selection,) = (out for _, out, _ in runs)
    assert [row["first_error"] for row in rows] == [one.first_error for one in toy_traces[:16]]
    assert all("every</b> sum" in row["critique"] for row in [*rows, dispute])
    assert steps["first_error"]["f1"] == pools["pools"]["accuracy"]["best_min"] == 1
    assert "stop_early" not in pools["gaming"]["paying"] and selection["selected"] == 3
    assert all(SHOWN in (tmp_path / f"{name}.html").read_text() for name in ("report", "pools", "audit"))
    assert {one["key"] for one in chat.requests} == {f"Bearer {KEY}"}
    assert KEY not in str([runs, *(path.read_text() for path in tmp_path.iterdir())])


def test_eval_counts_unreadable_replies_and_keeps_none_for_a_rerun(prm, chat, labels, candidates):
    words, chat.says = ("eval", "--model", chat.critic, "--votes", 1, "--data"), lambda _: "Lovely."
    status, _, err = prm(*words, labels)
    assert status and "No verdict could be read" in err
    chat.says = lambda body: "Lovely." if "<paragraph_0>\n0\n" in asked(body) else honest(body)
    _, (found,), err = prm(*words, labels)
    figures = found["first_error"]
    assert "no verdict on 2 of 16 traces" in err and "no verdict on 2 traces" in found["verdict"][0]
    assert (figures["unscored"], figures["flawed_accuracy"], figures["clean_accuracy"]) == (2, 0.75, 1)
    chat.says = lambda body: "Lovely." if "Let us check" in asked(body) else honest(body)
    gaming = prm(*words, candidates, "--gaming")[1][0]["gaming"]
    assert gaming["unread"] == gaming["solutions"] and "add_filler" not in gaming["tricks"]


def test_mostly_unreadable_replies_give_no_result(prm, chat, labels, candidates, tmp_path):
    chat.says = lambda body: honest(body) if "\n#### 99\n" in asked(body) else "Lovely."
    model = "--model", chat.critic, "--votes", 1, "--data"
    for words in (
        ("eval", *model, candidates),
        ("select", *model, candidates, "--out", tmp_path / "best.jsonl"),
        ("audit", *model, labels),
    ):
        status, out, err = prm(*words)
        assert (status, out) == (1, []) and "too few for a result. No verdict could be read" in err


def test_select_does_not_blame_the_policy_for_an_unreadable_reply(prm, chat, candidates, tmp_path):
    right = f"\n{arithmetic.generate(3, 0)[0].solution.splitlines()[-1]}\n"
    chat.says = lambda body: "Lovely." if right in asked(body) else honest(body)
    words = "--model", chat.critic, "--votes", 1, "--data", candidates, "--out", tmp_path / "best.jsonl"
    assert prm("select", *words)[1][0]["left_out"] == {"unread": 1}


def test_search(prm, chat, players, tmp_path):
    words = "search", *instead(players, "--model", chat.critic), "--votes", 1
    summary = prm(*words, "--n", 8, "--out", tmp_path / "found.jsonl")[1][0]
    assert summary["accuracy"] > prm(*words, "--n", 1)[1][0]["accuracy"]
    assert all("every</b> sum" in line for line in (tmp_path / "found.jsonl").read_text().splitlines())
    chat.says = lambda _: "Lovely."
    status, _, err = prm(*words, "--n", 2)
    assert status == 1 and "No verdict could be read" in err


def test_selfplay_retrains_nothing_and_stops_at_an_unreadable_reply(prm, chat, players, tmp_path):
    sizes = "selfplay={rounds: 2, updates: 1, problems: 4, group_size: 4}"
    words = "selfplay", *instead(players, "--model", keyed(chat)), "--votes", 1, sizes, "--out", tmp_path
    says, chat.says = chat.says, lambda _: "Lovely."
    status, _, err = prm(*words)
    assert status == 1 and "No verdict could be read" in err and not (tmp_path / "policy").exists()
    chat.says = says
    status, summaries, err = prm(*words)
    assert status == 0 and summaries[0]["label_tokens"] == 0 and not list(tmp_path.glob("prm-*")), err
    assert all(0 < row["reward"] <= row["accuracy"] for row in metrics(tmp_path))
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in text for text in [*files, err.encode()])


def test_the_service_and_its_page(chat, chromium):
    item = {"prompt": "7 + 5", "steps": ["7 + 5 = 13"]}
    config = ServeConfig(port=0, critic={"votes": 1, "server": {"retries": 0}})
    with background_service(keyed(chat), config) as service, Client(service.url, retries=0) as client:
        assert not chat.requests and client.info().name == "critic:judge"
        assert KEY not in "".join(
            httpx.get(service.url + route, trust_env=False).text for route in ("/v1/model", "/v1/models")
        )
        assert client.score([item])[0].first_error == 0 and len(chat.requests) == 1
        chat.refuses = lambda _: (500, {"error": f"{KEY} is out of order"})
        with pytest.raises(ServiceError, match=r"\*\*\* is out of order"):
            client.score([item])
        chat.refuses = lambda _: None

        with sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page()
            expect.set_options(timeout=60_000)
            page.goto(service.url)
            page.get_by_label("Problem").fill("7 + 5")
            page.get_by_label("Solution").fill("7 + 5 = 12\n#### 13")
            page.get_by_role("button").click()
            expect(page.locator("#critique")).to_contain_text("Hello, ***. I did <b>every</b> sum")
            expect(page.locator("li.first-error .number")).to_have_text("2")
            chat.says = lambda _: "Lovely."
            page.get_by_role("button").click()
            expect(page.get_by_role("status")).to_contain_text("No verdict could be read")
            expect(page.locator("#critique")).to_be_hidden()
        query = {"query": ["7 + 5\n#### 12"], "prompts": ["7 + 5\n"]}
        assert httpx.post(f"{service.url}/get_reward", json=query, trust_env=False).status_code == 500


def test_only_critiques_that_agree_are_kept_and_a_stop_loses_none(
    prm, chat, toy_traces, tmp_path, monkeypatch
):
    monkeypatch.setattr("prm.labelling.critiques._AT_ONCE", 8)
    unknown = toy_traces[0].model_copy(update={"labels": [None] * len(toy_traces[0].steps)})
    write_records(data := tmp_path / "labels.jsonl", [*toy_traces[:24], unknown])
    chat.says = lambda body: random.Random(body["seed"]).choice([honest(body), "\\boxed{4}", "Lovely."])
    words = "critique", "--model", chat.critic, "--data", data, "--out", tmp_path / "kept.jsonl"
    chat.refuses = lambda body: toy_traces[20].prompt in asked(body) and (402, {"error": "No credit"})
    assert prm(*words)[0] == 1
    chat.refuses, chat.requests[:] = lambda _: None, []
    status, (summary,), _ = prm(*words)
    rows = [json.loads(line) for line in (tmp_path / "kept.jsonl").read_text().splitlines()]
    assert status == 0 and not any(f"\n{toy_traces[0].prompt}\n" in asked(one) for one in chat.requests)
    assert all(row["solution"] == honest({"messages": [{"content": row["prompt"]}]}) for row in rows)
    assert {row["labelled_by"] for row in rows} == {"model-labelled: distilled from judge"}
    assert summary["flawed"] + summary["clean"] == summary["replies"]["agreed"] == len(rows) < 24
    assert (summary["traces"], summary["unlabelled"]) == (25, 1) and min(summary["replies"].values()) > 0
    chat.says = lambda _: "Lovely."
    status, _, err = prm(*words[:-1], tmp_path / "none.jsonl")
    assert status == 1 and "48 could not be read" in err and not list(tmp_path.glob("none*"))


def test_a_student_of_a_genprm_teacher_works_with_no_setting(prm, chat, toy_traces, tmp_path):
    from benchmarks.toy_critic import make_student

    def says(body):
        return choice("\\boxed{No}" if re.search(r"(^|\n)0$", asked(body)) else "\\boxed{Yes}")

    chat.says, student = says, tmp_path / "from-genprm"
    short = [
        Trace(prompt=one.prompt, segments=one.steps[:2], labels=one.labels[:2])
        for one in toy_traces
        if one.first_error in (None, 0, 1)
    ]
    write_records(data := tmp_path / "labels.jsonl", short[:60])
    write_records(test := tmp_path / "test.jsonl", short[60:])
    teacher = chat.critic.replace("judge", "GenPRM-7B")
    assert prm("critique", "--model", teacher, "--data", data, "--out", tmp_path / "kept.jsonl")[0] == 0
    make_student(tmp_path / "kept.jsonl", tmp_path / "untrained", 0)
    files = "--data", tmp_path / "kept.jsonl", "--model", tmp_path / "untrained", "--out", student
    status, _, err = prm(
        "train", "--objective", "sft", *files, "--max-steps", 80, "train={lr: 0.003, batch_size: 16}"
    )
    assert status == 0 and "Not used" not in err, err
    figures = prm("eval", "--model", f"critic:{student}", "--data", test)[1][0]["first_error"]
    assert figures["f1"] > 0.8
    result = Critic(student).score(short[-1:])[0]
    assert result.votes == 1 and 0 < result.reward < 1


def test_a_critic_s_settings_need_a_critic(prm, make_prm, labels, tiny_folder):
    for words, message in [
        (("score", "--model", make_prm(), "--votes", 2), "unless the model is a critic"),
        (("score", "--model", f"critic:{tiny_folder}", "scorer.critic.server.retries=1"), "is a URL"),
        (("train", "--model", f"critic:{tiny_folder}", "--dry-run"), "only scores"),
    ]:
        status, _, err = prm(*words, "--data", labels)
        assert status == 2 and message in err, err
