"""`prm label` as long runs meet it: killed, short of budget, spread over Ray, and against a real server."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import httpx
import pytest

from prm.io.files import write_records
from prm.io.readers import Reader
from prm.tasks import arithmetic
from prm_serve.server import free_port
from tests.cli.words import instead
from tests.processes import titled

BRIEF = "sampling.batch_size=12", "sampling.max_new_tokens=48", "label.rollouts=2"


@pytest.fixture
def words(model_server, tmp_path):
    write_records(tmp_path / "problems.jsonl", arithmetic.generate(40, seed=0))
    server = "sampling.server={tokenizer: none, concurrency: 4, backoff_seconds: 0}"
    return "label", "--problems", tmp_path / "problems.jsonl", "--policy", model_server.url, server


@pytest.fixture
def unbroken(prm, words, model_server, tmp_path):
    _, (summary,), _ = prm(*words, "--out", tmp_path / "unbroken.jsonl")
    requests, model_server.requests, model_server.peak = len(model_server.requests), [], 0
    return (tmp_path / "unbroken.jsonl").read_bytes(), summary, requests


@pytest.fixture
def out(tmp_path):
    return tmp_path / "labels.jsonl"


def size(path):
    return path.stat().st_size if path.exists() else 0


@pytest.mark.parametrize("strategy", ["every_step", "bisect", "tree"])
def test_each_strategy_finds_the_true_first_errors(prm, words, out, strategy):
    prm(*words, "--out", out, "--strategy", strategy, "label={problems: 12, samples: 10, doubt: 0}")
    traces = list(Reader(out).traces())
    assert [t.first_error for t in traces] == [arithmetic.first_error(t.prompt, t.steps) for t in traces]
    assert len({trace.first_error for trace in traces}) > 3


def test_killed_again_and_again_it_gives_the_unbroken_result(
    prm, start, wait_until, words, model_server, unbroken, out
):
    expected, summary, requests = unbroken
    model_server.delay, rng = 0.02, random.Random(0)
    for _ in range(4):
        process, before = start(*words, "--out", out), size(out)
        wait_until(lambda before=before: size(out) > before, process)
        time.sleep(rng.random() / 20)
        process.kill()
        process.communicate()
        assert expected.startswith(out.read_bytes()) and size(out) < len(expected)
    assert prm(*words, "--out", out, "sampling.server.concurrency=9")[1] == [summary]
    assert out.read_bytes() == expected
    # Only the four problems under way at each kill are asked for again.
    assert len(model_server.requests) <= requests + 4 * 4 * 21


def test_a_local_policy_resumes_to_the_same_bytes(
    prm, start, wait_until, policy, problems_file, out, tmp_path
):
    (tmp_path / "many.jsonl").write_text(problems_file.read_text() * 3)
    words = "label", "--problems", tmp_path / "many.jsonl", "--policy", policy, *BRIEF
    process = start(*words, "--out", out)
    wait_until(lambda: size(out), process)
    process.kill()
    process.communicate()
    stopped = size(out)
    assert prm(*words, "--out", out)[1] == prm(*words, "--out", tmp_path / "unbroken.jsonl")[1]
    assert out.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes() and stopped < size(out)


def test_a_budget_stops_near_its_limit_and_can_be_raised(prm, words, unbroken, out):
    expected, summary, _ = unbroken
    for budget in (5000, 5000, 15000):
        status, (partial,), err = prm(*words, "--out", out, "--budget", budget)
        assert status == 0 and partial["remaining_problems"] and "The budget is spent" in err
        assert budget <= partial["generated_tokens"] < budget + 2000
    assert prm(*words, "--out", out)[1] == [summary] and out.read_bytes() == expected


def test_a_server_s_failure_loses_nothing_and_labels_nothing(prm, words, model_server, unbroken, out):
    model_server.fault = lambda _: len(model_server.requests) > 100 and (503, {})
    status, _, err = prm(*words, "--out", out)
    assert status == 1 and "answered 503" in err and size(out)
    model_server.fault = lambda _: None
    assert prm(*words, "--out", out)[0] == 0 and out.read_bytes() == unbroken[0]


def test_ctrl_c_does_not_wait_for_a_slow_server(start, wait_until, words, model_server, out):
    model_server.delay = 120
    process = start(*words, "--out", out)
    wait_until(lambda: model_server.requests, process)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err


def test_whatever_would_change_the_labels_is_refused(prm, words, model_server, out, problems_file):
    prm(*words, "--out", out, "label.problems=2")
    before = out.read_bytes()
    for change in ("seed=1", "label.rollouts=2", "sampling.temperature=0.5", "sampling.server.extra.top_k=1"):
        status, _, err = prm(*words, "--out", out, change)
        assert status == 2 and change.split("=")[0].removesuffix(".top_k") + " was" in err
    assert "input was" in prm(*instead(words, "--out", out, "--problems", problems_file))[2]
    model_server.models = ["another"]
    assert "policy was" in prm(*words, "--out", out)[2] and out.read_bytes() == before


def test_a_dry_run_projects_the_cost_and_writes_nothing(prm, words, unbroken, out):
    _, (projection,), _ = prm(*words, "--out", out, "--dry-run")
    low, high = projection["projected_tokens_interval"]
    assert low < unbroken[1]["generated_tokens"] < high < 2 * low
    assert projection["projected_hours"] == pytest.approx(projection["pilot_seconds"] * 40 / 16 / 3600)
    assert not list(out.parent.glob("labels*"))


def test_scattered_solutions_of_one_problem_share_their_rollouts(prm, words, model_server, out, tmp_path):
    rows = [{"prompt": f"{n} + 1", "answer": n + 1, "steps": [f"{n} + 1 = 0", "#### 0"]} for n in (1, 2, 1)]
    (tmp_path / "given.json").write_text(json.dumps(rows))
    _, (summary,), _ = prm("label", "--traces", tmp_path / "given.json", *words[3:], "--out", out)
    prompts = {request["prompt"] for request in model_server.requests if "prompt" in request}
    assert (summary["problems"], summary["traces"], len(prompts)) == (2, 3, 2 + 2)  # and each bare problem


def test_a_reviewer_behind_a_chat_api(prm, words, model_server, out):
    def finds_nothing(body):
        if "messages" in body:
            verdict = re.findall(r"Verdict-\w+: none", body["messages"][0]["content"])[0]
            return 200, {"choices": [{"message": {"content": verdict}, "finish_reason": "stop"}]}

    model_server.fault = finds_nothing
    _, (summary,), _ = prm(*words, "--out", out, "--reviewer", model_server.url, "label.problems=4")
    assert summary["reviewer"] == {
        "agreed": summary["traces"],
        "disagreed": summary["samples"]["wrong"],
        "undecided": 0,
    }
    assert {(t.correct, t.labelled_by.split(":")[0]) for t in Reader(out).traces()} == {
        (True, "model-labelled")
    }


def workers(survivors):
    return titled("ray::LabelWorker", survivors())


def test_ray_workers_outlast_a_killed_worker_and_a_killed_command(
    start, wait_until, words, model_server, unbroken, out, survivors
):
    model_server.delay = 0.1
    process = start(*words, "--out", out, "--workers", 2)
    wait_until(lambda: size(out), process)
    process.kill()
    process.wait()
    assert survivors(wait=120) == []

    process, before = start(*words, "--out", out, "--workers", 2, "--json"), size(out)
    wait_until(lambda: size(out) > before and len(workers(survivors)) == 2, process)
    workers(survivors)[0].kill()
    assert size(out) < len(unbroken[0])
    model_server.delay = 0
    summary, err = process.communicate(timeout=240)
    assert (process.returncode, survivors()) == (0, []), err
    assert (out.read_bytes(), json.loads(summary)) == unbroken[:2]


def test_the_verifier_works_inside_a_ray_worker(start, words, out, tmp_path):
    rows = [{"prompt": "p", "answer": 0.75, "steps": [f"#### {text}"]} for text in ("3/4", "3/2^2", "3/2^3")]
    (tmp_path / "given.json").write_text(json.dumps(rows))
    process = start("label", "--traces", tmp_path / "given.json", *words[3:], "--out", out, "--workers", 1)
    _, err = process.communicate(timeout=240)
    assert process.returncode == 0, err
    assert [trace.correct for trace in Reader(out).traces()] == [True, True, False]


HEAD = """
import json, os, sys
from prm.cluster import local_ray
with local_ray():
    import ray
    print(json.dumps([ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"]]), flush=True)
    sys.stdin.read()
    print(len(ray.nodes()))
"""


def test_an_existing_cluster_is_used_and_left_running(
    prm, start, policy, problems_file, out, monkeypatch, survivors
):
    words = "label", "--problems", problems_file, "--policy", policy, *BRIEF
    head = subprocess.Popen(
        [sys.executable, "-c", HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    try:
        address, token = json.loads(head.stdout.readline())
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        process = start(*words, "--out", out, "--cluster", address, "--workers", 2, "--json")
        summary, err = process.communicate(timeout=240)
        assert process.returncode == 0, err
    finally:
        assert head.communicate(timeout=60)[0] == "1\n"
    _, (alone,), _ = prm(*words, "--out", out.with_name("alone.jsonl"))
    assert json.loads(summary)["samples"] == alone["samples"]
    status, _, err = prm(*words, "--out", out.with_name("gone.jsonl"), "--cluster", address)
    assert status == 2 and "No Ray cluster answers" in err


def test_against_transformers_serve(prm, policy, problems_file, out, tmp_path, wait_until):
    model = shutil.copytree(policy, tmp_path / "model")
    path = model / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": True}))
    port = free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--host", "127.0.0.1"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    server = subprocess.Popen([*command, "--port", str(port)], env=environment)

    def up():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False

    try:
        wait_until(up, server)
        words = "--policy", f"http://127.0.0.1:{port}", "sampling.max_new_tokens=48", "label.rollouts=3"
        words += ("label.problems=5",)
        status, summaries, err = prm("label", "--problems", problems_file, "--out", out, *words)
    finally:
        server.kill()
        server.wait()
    assert status == 0, err
    assert 0 < summaries[0]["solve_rate"] < 1 and summaries[0]["wrong_steps"]
    assert any(0 < (value or 0) < 1 for trace in Reader(out).traces() for value in trace.values)


def test_workers_take_no_numbered_device(prm, tiny_folder, problems_file, out):
    words = "--problems", problems_file, "--policy", tiny_folder, "--out", out, "--workers", 2
    status, _, err = prm("label", *words, "sampling.device=cuda:1")
    assert status == 2 and "CUDA_VISIBLE_DEVICES" in err
