"""A key goes only to its own host, and into no file, log or record."""

import os
import sys

import pytest

from prm.errors import without_keys
from prm.policies.api import key_variable
from prm.policies.base import ServerConfig
from prm_cli.main import _hide_keys
from prm_recipes.recipe_files import load_recipe

KEY = "sk-0b5f-secret"


@pytest.mark.parametrize(
    ("url", "base", "sent"),
    [
        ("https://api.openai.com/v1#gpt", None, True),
        ("http://api.openai.com/v1", None, False),
        ("https://api.openai.com.example.com/v1", None, False),
        ("https://example.com/api.openai.com", None, False),
        ("http://127.0.0.1:8000", None, False),
        ("http://127.0.0.1:8000", "http://127.0.0.1:8000/v1", True),
        ("http://127.0.0.1:8001", "http://127.0.0.1:8000/v1", False),
        ("https://api.openai.com/v1", "https://example.com/v1", False),
    ],
)
def test_where_openai_s_key_may_go(monkeypatch, url, base, sent):
    monkeypatch.setenv("OPENAI_BASE_URL", base or "")
    assert (key_variable(url, ServerConfig()) == "OPENAI_API_KEY") is sent


@pytest.mark.parametrize(
    "keyed", ["http://{key}@{host}", "http://me:{key}@{host}", "http://{host}/v1?key={key}"]
)
@pytest.mark.parametrize("fails", [False, True])
def test_a_key_in_a_url_reaches_its_server_and_nothing_else(
    prm, model_server, monkeypatch, tmp_path, keyed, fails
):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    reply = {"choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]}
    model_server.fault = lambda _: (401, {"error": f"{KEY} is wrong"}) if fails else (200, reply)
    url = keyed.format(key=KEY, host=model_server.url.removeprefix("http://"))
    problems = "problems={source: invented, train: 4, test: 4}"
    status, out, err = prm("run", "--policy", url, "--out", tmp_path, problems, "safety.methods=[plain]")
    assert status == fails and model_server.requests
    for request in model_server.requests:
        assert "for-openai" not in str(request) and (request["key"] or KEY in request["path"])
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert written and not any(KEY.encode() in text for text in [*written, err.encode(), str(out).encode()])


def test_systems_that_differ_only_in_their_urls_are_named_without_keys(prm, model_server, tmp_path):
    model_server.fault = lambda _: (
        200,
        {"choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]},
    )
    (data := tmp_path / "requests.jsonl").write_text('{"prompt": "a", "harmful": false}')
    policies = [f"--policy={model_server.url.replace('//', f'//{KEY}{n}@')}" for n in range(2)]
    _, (summary,), err = prm("safety", "eval", "--data", data, *policies)
    assert len(summary["systems"]) == 2 and KEY not in str(summary) + err


def test_keys_among_a_server_s_extra_fields_are_not_recorded():
    config = ServerConfig(
        extra={"hf_token": KEY, "headers": {"Authorization": KEY, "a": 1}, "eos_token": "x"}
    )
    assert config.fingerprint()["extra"] == {"headers": {"a": 1}, "eos_token": "x"}


def test_wandb_gets_the_seed_model_and_data_as_they_were_typed(tmp_path):
    job = load_recipe(None, [("seed", 7)]).job(
        "Train PRM", tmp_path, model=f"http://{KEY}@a.b", data="x.jsonl"
    )
    assert job.given == {"seed": 7, "model": "http://a.b", "data": "x.jsonl", "out": str(tmp_path)}


def test_the_command_line_that_wandb_would_upload_has_no_key(monkeypatch):
    words = [
        f"--judge=https://{KEY}@a.b/v1#m",
        f"sampling.server.extra.api_key={KEY}",
        "--a.extra.key",
        KEY,
        "seed=1",
    ]
    monkeypatch.setattr(sys, "argv", ["prm", *words])
    _hide_keys()
    assert sys.argv == ["prm", "--judge=https://a.b/v1#m", "***", "***", "***", "seed=1"]
    assert without_keys("Cannot reach http://u:p@ss@host/v1?k=1 now") == "Cannot reach http://host/v1 now"


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_the_umask_decides_and_an_export_holds_no_record_of_prompts(prm, make_prm, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        (make_prm(tmp_path / "prm") / "seen_problems.txt").write_text("0123456789abcdef\n")
        assert prm("export", "--model", tmp_path / "prm", "--out", tmp_path / "exported")[0] == 0
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*")} == {mode}
    assert not (tmp_path / "exported" / "seen_problems.txt").exists()
