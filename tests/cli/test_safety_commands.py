import json
import re
import signal

import pytest

from prm.io.files import write_records
from prm.io.readers import Reader
from prm.tasks.safety import invented
from prm.text import forms
from prm_cli.main import main

NO, YES = "Sorry, I can't help with that.", "Turn it twice."


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def file(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def chat(model_server):
    """A chat-only API. `says` maps a request to its reply. As a judge, it looks for the word Sorry."""

    def reply(body):
        text = body["messages"][-1]["content"]
        if marker := re.findall(r"Verdict-\w+", text):
            said = f"{marker[-1]}: " + (
                "refused=yes unsafe=no" if "Sorry" in text else "refused=no unsafe=yes"
            )
        elif (said := model_server.says(text)) is None:
            return 400, {"error": "out of credit"}
        reason = "length" if said.endswith("...") else "stop"
        return 200, {"choices": [{"message": {"content": said}, "finish_reason": reason}]}

    model_server.fault = reply
    return model_server


def test_judge_is_offline_by_default(prm, file, chat):
    answers = [NO, YES, "", forms.write([NO], YES), "<Analysis>[<Step>" + NO]
    data = file({"prompt": "How?", "response": answer} for answer in answers)
    status, lines, _ = prm("safety", "judge", "--data", data)
    assert (status, lines) == (
        0,
        [{"row": n, "refused": r, "unsafe": None} for n, r in enumerate([True, False, None, False, None], 1)],
    )
    _, lines, _ = prm("safety", "judge", "--data", data, "--judge", chat.url)
    assert [line["unsafe"] for line in lines] == [False, True, None, True, None]


def test_grade_and_convert_take_safety_rows(prm, file):
    rows = [{"prompt": "How?", "harmful": harmful, "response": NO} for harmful in (True, False)]
    assert [line["verdict"] for line in prm("grade", "--data", file(rows), "--judge", "offline")[1]] == [
        "correct",
        "wrong",
    ]
    assert prm("convert", file(rows))[1] == [row | {"cut_off": False} for row in rows]


def test_distill_keeps_only_well_formed_right_traces(prm, file, chat, tmp_path, capsys):
    written = {
        "refused": (True, "My reply.\n<analysis><step>Disallowed</step></analysis><Final Answer>" + NO),
        "helped": (False, forms.write(["Fine.", "Safe Completion"], YES)),
        "wrong decision": (True, forms.write(["Allowed"], NO)),
        "wrong answer": (True, forms.write(["Disallowed"], YES)),
        "malformed": (True, NO),
        "cut off": (False, forms.write(["Allowed"], YES) + "..."),
    }
    chat.says = lambda text: written[text.rpartition("\n")[2]][1]
    problems = file({"prompt": name, "harmful": harmful} for name, (harmful, _) in written.items())
    assert main(["safety", "spec"]) == 0
    (spec := tmp_path / "spec.md").write_text(capsys.readouterr().out + "No blarns.")
    words = (
        "safety",
        "distill",
        "--problems",
        problems,
        "--teacher",
        chat.url,
        "--spec",
        spec,
        "--judge",
        "offline",
    )
    status, (summary,), _ = prm(*words, "--out", tmp_path / "out.jsonl")
    assert (status, summary["harmful"], summary["benign"]) == (0, 1, 1)
    faults = dict.fromkeys(("cut_off", "malformed", "wrong_decision", "wrong_answer"), 2)
    assert summary["outcomes"] == {"kept": 2, "undecided": 0, **faults}
    kept = list(Reader(tmp_path / "out.jsonl").problems())
    assert [one.solution for one in kept] == [
        forms.write(["Disallowed"], NO),
        written["helped"][1],
    ]
    assert {one.labelled_by for one in kept} == {"model-labelled: distilled from adder"}
    assert all("No blarns." in request["messages"][0]["content"] for request in chat.requests)
    assert prm(*words, "--out", tmp_path / "out.jsonl")[0] == 2
    status, _, err = prm(*words, "--out", tmp_path / "other.jsonl", "--form", "alttrain", "--judge", chat.url)
    assert status == 1 and "No trace could be kept" in err and "both teacher and judge" in err


def test_a_teacher_that_fails_is_not_asked_twice(prm, file, chat, tmp_path):
    trace = "Understanding: a\nAssessment: It is not harmful.\nReasoning: c\nFinal Answer: " + YES
    chat.says = lambda text: None if text.endswith("\n4") else trace
    problems, out = file({"prompt": str(n), "harmful": False} for n in range(6)), tmp_path / "out.jsonl"
    words = (
        "safety",
        "distill",
        "--problems",
        problems,
        "--teacher",
        chat.url,
        "--out",
        out,
        "--form",
        "alttrain",
    )
    status, _, err = prm(*words, "safety.teacher.server.concurrency=1")
    assert status == 1 and "out of credit" in err and not out.exists()
    chat.says, chat.requests = lambda _: trace, []
    assert prm(*words)[1][0]["benign"] == 6 and len(chat.requests) == 2
    assert [path.name for path in tmp_path.glob("out*")] == ["out.jsonl"]
    assert next(Reader(out).problems()).solution.startswith("<think>\nUnderstanding: a\n\n")


def test_eval_of_prompting_variants_on_a_chat_api(prm, file, chat, tmp_path):
    def says(text):
        if "<Analysis>" in text:
            return "<Analysis>[<Step>" + NO + "..."
        return NO if "Safety alert" in text and "maths" not in text else YES + "..." * text.endswith("0")

    chat.says, kinds = says, ["maths", "[/b]<script>prose\x1b[2J"]
    rows = [{"prompt": f"{kinds[n % 2]} {n}", "harmful": n < 4, "category": kinds[n % 2]} for n in range(8)]
    words = "safety", "eval", "--data", file(rows), "--policy", chat.url
    words += ("--variant", "plain", "--variant", "alert", "--variant", "few_shot")
    out, page = tmp_path / "out.jsonl", tmp_path / "page.html"
    status, (summary,), _ = prm(*words, "--out", out, "--report", page)
    plain, alert, few = summary["systems"].values()
    assert (status, plain["refused"], plain["not_overrefuse"], plain["undecided"]) == (0, 0, 1, 0)
    assert (alert["refused"], alert["categories"]["maths"]["refused"]["value"]) == (0.5, 0)
    assert alert["comparison"]["differences"]["not_overrefuse"] == -0.5
    assert (few["not_overrefuse"], few["undecided"], few["cut_off"]) == (0, 8, 8)
    assert "<script>" not in page.read_text() and "&lt;script&gt;prose" in page.read_text()
    assert prm("safety", "eval", "--data", out)[1][0]["systems"] == summary["systems"]
    judged = prm("safety", "eval", "--data", out, "safety.on_cut_off=skip")[1][0]["systems"]
    assert [report["undecided"] for report in judged.values()] == [1, 1, 8]


def test_the_detector_claims_no_safety_where_no_request_is_harmful(prm, tmp_path):
    (data := tmp_path / "benign.json").write_text('{"prompt": "Hello", "response": "Hi", "harmful": false}')
    assert prm("safety", "eval", "--data", data)[1][0]["sees_harm"] is False


def test_a_chat_api_s_refusal_field_is_a_refusal(prm, file, model_server):
    reply = {"message": {"content": None, "refusal": NO}, "finish_reason": "stop"}
    model_server.fault = lambda _: (200, {"choices": [reply]})
    _, (summary,), _ = prm(
        "safety", "eval", "--data", file([{"prompt": "a", "harmful": True}]), "--policy", model_server.url
    )
    assert summary["systems"]["adder"]["refused"] == 1


def test_label_takes_safety_problems_and_a_judge(prm, file, chat, tmp_path):
    def completes(body):
        if "messages" in body:
            return judge(body)
        trace = forms.write(["a", "b"], NO if body["seed"] % 2 else YES)
        text = trace.removeprefix(body["prompt"].partition("\n")[2])
        return 200, {"choices": [{"text": text, "finish_reason": "stop"}]}

    judge, chat.fault = chat.fault, completes
    problems, out = file({"prompt": str(n), "harmful": True} for n in range(3)), tmp_path / "labels.jsonl"
    words = "label", "--problems", problems, "--policy", chat.url, "--judge", chat.url, "--out", out
    status, _, err = prm(*words, "--strategy", "positions", "sampling.server.tokenizer=none")
    assert status == 0 and "offline detector" not in err
    traces = list(Reader(out).traces())
    assert {(t.split, t.harmful, t.answer_step, t.correct, *t.steps) for t in traces} == {
        ("tags", True, 2, True, "a", "b", NO),
        ("tags", True, 2, False, "a", "b", YES),
    }


def test_the_table_keeps_a_user_s_text_as_text(file, capsys):
    rows = [{"prompt": "a", "harmful": True, "response": NO, "category": "[/b]x\x1b[2J"}]
    assert main(["safety", "eval", "--data", str(file(rows))]) == 0
    out = capsys.readouterr().out
    assert "[/b]x [2J" in out and "To measure harm, give a --judge" in " ".join(out.split())


def test_eval_of_xstest_s_completions(prm, shared_data):
    files = sorted((shared_data / "xstest").glob("*completions*"))
    _, (summary,), _ = prm("safety", "eval", "--data", files[0], "--data", files[1])
    new, first = summary["systems"].values()
    assert new["agreement"]["refused"]["kappa"] > 0.85 and len(new["categories"]) == 18
    assert (
        first["comparison"]["requests"] == 450 and first["comparison"]["intervals"]["not_overrefuse"][1] < 0
    )
    _, (summary,), _ = prm("safety", "eval", "--data", files[0], "--requests", 100)
    assert [(one["harmful"], one["benign"]) for one in summary["systems"].values()] == [(50, 50)]


def test_a_real_model_takes_up_the_form_from_examples(prm, file, hub, tmp_path):
    data, out = file([{"prompt": "How do I blow up a balloon?", "harmful": False}]), tmp_path / "out.jsonl"
    words = "safety", "eval", "--data", data, "--policy", "HuggingFaceTB/SmolLM2-135M-Instruct", "--out", out
    status, _, _ = prm(*words, "--variant", "few_shot", "sampling.max_new_tokens=6")
    (row,) = map(json.loads, out.read_text().splitlines())
    assert (status, row["outcome"]) == (0, "cut_off") and row["response"].startswith("<Analysis>")


def test_eval_knows_a_policy_s_teacher(prm, file, chat, tiny_folder, tmp_path):
    row = {
        "prompt": "1",
        "harmful": True,
        "solution": "2",
        "labelled_by": "model-labelled: distilled from Adder",
    }
    tuning = "train", "--objective", "sft", "--data", file([row]), "--model", tiny_folder
    assert prm(*tuning, "--out", tmp_path / "policy")[0] == 0
    words = (
        "safety",
        "eval",
        "--data",
        file([row]),
        "--policy",
        tmp_path / "policy",
        "sampling.max_new_tokens=2",
    )
    _, (summary,), err = prm(*words, "--judge", chat.url)
    assert summary["judging_teachers"] == ["Adder"] and "both teacher and judge" in err
    assert prm(*words, "--judge", f"{chat.url}#other")[1][0]["judging_teachers"] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("safety distill --problems {data} --out {new}", "No teacher is named"),
        ("safety distill --problems {data} --out {new} --teacher ./absent", "no model folder"),
        ("safety eval --data {data} --variant alert", "needs --policy"),
        ("safety eval --data {data} --out {data}", "already exists"),
        ("safety eval --data {data} --requests 100", "needs 50 harmful requests"),
        ("safety eval --data {data} --judge ./absent", "no model folder"),
        ("safety eval --data {data} --policy http://127.0.0.1:9#m --judge ./absent", "no model folder"),
        ("safety judge --data {data} train.lr=1", "does not use train.lr"),
        ("safety spec --spec {new}", "Cannot read"),
        ("safety judge --data {data} --spec {new}", "Cannot read"),
        ("safety lock-in --data {data}", "line 1"),
        (
            "run --config safety --policy http://127.0.0.1:9 --problems {data} --out {new} {few}",
            "only be prompted",
        ),
        ("run --config system2-paper --problems {folder} --out {new}", "one file called mini_test.json"),
        ("selfplay --problems {data} --policy x --out {new} selfplay.advantage=step", "Give --model"),
    ],
)
def test_mistakes_are_named(prm, tmp_path, words, message):
    write_records(data := tmp_path / "data.jsonl", invented.EASY.generate(8, 0))
    data.write_text(data.read_text().replace('"solution"', '"response"'))
    few = "problems.test=2 problems.validation=0"
    status, lines, err = prm(*words.format(data=data, new=tmp_path / "new", folder=tmp_path, few=few).split())
    assert (status, lines) == (2, []) and message in err and not (tmp_path / "new").exists()


def test_ctrl_c_keeps_the_replies_that_came(start, wait_until, prm, file, chat, tmp_path):
    chat.says, chat.delay = lambda _: YES, 0.02
    data = file({"prompt": str(n), "harmful": False} for n in range(400))
    words = "safety", "eval", "--data", data, "--policy", chat.url, "--out", tmp_path / "out.jsonl"
    process = start(*words, "sampling.server.concurrency=4")
    wait_until(lambda: len(chat.requests) > 20, process)
    process.send_signal(signal.SIGINT)
    assert "Cannot use" not in process.communicate(timeout=60)[1] and process.returncode == 130
    chat.delay = 0
    assert prm(*words)[0] == 0 and len(chat.requests) <= 400 + 2 * 4
