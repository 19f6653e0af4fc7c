"""`prm selfplay` against the real service."""

import json
import os
import signal

import pytest

from prm import Client
from prm.tasks import arithmetic
from prm_cli.main import main
from prm_serve.server import free_port
from prm_train.config import TrainConfig
from prm_train.selfplay.config import SelfPlayConfig
from tests.cli.words import instead
from tests.processes import titled
from tests.site.fork_server import real
from tests.train.plays import assert_same_policy, play
from tests.train.runs import metrics

SETTINGS = {
    "rounds": 2,
    "updates": 12,
    "problems": 4,
    "group_size": 4,
    "lr": 1e-4,
    "advantage": "min",
    "recovery": {"share": 0.5},
    "retrain_updates": 20,
    "label": {"rollouts": 4, "samples": 8},
    "save_every": 2,
}


@pytest.fixture(scope="module")
def model(make_prm):
    return make_prm()


@pytest.fixture(scope="module")
def unbroken(policy, model, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    summary = play(policy, model, arithmetic.generate(8, seed=0), out, held_out=0, **SETTINGS)
    assert summary["rounds"][0]["model_version"]
    return out


@pytest.fixture
def words(policy, model, problems_file, tmp_path):
    flags = "--problems", problems_file, "--policy", policy, "--model", model, "--out", tmp_path / "out"
    sizes = "sampling={max_new_tokens: 48, batch_size: 256}", "train={lr: 0.001, validation: 0.3}"
    return "selfplay", *flags, "--json", f"selfplay={json.dumps(SETTINGS)}", *sizes


def rows(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0


def assert_same_run(out, unbroken):
    keys = "update", "model_version", "recovery_groups", "correct"
    assert [[row[k] for k in keys] for row in metrics(out)] == [
        [row[k] for k in keys] for row in metrics(unbroken)
    ]
    assert_same_policy(out, unbroken, 2e-5)


def test_ray_workers_kill_9_and_ctrl_c(
    start, words, policy, model, unbroken, survivors, wait_until, tmp_path
):
    process, out = start(*words, "--workers", 2), tmp_path / "out"
    wait_until(lambda: rows(out) > 2, process)
    titled("ray::SamplingWorker", survivors())[0].kill()
    wait_until(lambda: rows(out) > 13, process)
    process.kill()
    assert process.wait() == -signal.SIGKILL and survivors(wait=120) == [] and rows(out) < 17

    process = start(*words)
    wait_until(lambda: rows(out) > 17, process)
    os.killpg(real(process.pid), signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, survivors()) == (130, [])
    assert "Resuming after update" in err and "Traceback" not in err

    play(policy, model, arithmetic.generate(8, seed=0), out, held_out=0, **SETTINGS)
    assert_same_run(out, unbroken)


def test_a_running_service_that_restarts(
    start, prm, words, unbroken, model, make_prm, survivors, wait_until, monkeypatch, tmp_path
):
    (models := tmp_path / "models").mkdir()
    url, folder, out = (
        f"http://127.0.0.1:{(port := free_port())}",
        f"serve.models_dir={models}",
        tmp_path / "out",
    )

    def serve():
        service = start("serve", "--model", model, "--port", port, "--json", folder)
        assert json.loads(service.stdout.readline())["url"] == url
        return service

    status, _, err = prm(*words, "--service", url, folder)
    assert status == 2 and "PRM_ADMIN_KEY" in err
    monkeypatch.setenv("PRM_ADMIN_KEY", "admin")
    service = serve()
    status, _, err = prm(*instead(words, "--service", url, folder, "--model", make_prm(seed=5)))
    assert status == 2 and "does not hold this run's PRM" in err
    status, (summary,), err = prm(
        *instead(words, "--model", url, "--out", tmp_path / "frozen", "selfplay.updates=1")
    )
    assert (status, summary["label_tokens"]) == (0, 0) and "is not retrained" in err

    process = start(*words, "--service", url, folder)
    wait_until(lambda: rows(out) > 13, process)
    service.terminate()
    log = list(map(json.loads, service.communicate(timeout=60)[1].splitlines()))
    assert service.returncode == 0 and rows(out) < 24
    assert [line["model"] for line in log if line["event"] == "swap"] == ["prm-1"]
    service = serve()  # with the first PRM again
    summary, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    assert_same_run(out, unbroken)
    assert json.loads(summary)["policy_samples"] == 24 * 16
    assert "reward against accuracy" in (out / "report.html").read_text()
    with Client(url) as client:
        taken = [played["model_version"] for played in json.loads(summary)["rounds"]]
        assert client.info().model_version == [*filter(None, taken)][-1]
    service.terminate()
    service.wait(timeout=60)


def test_inputs_inside_the_output_are_refused(prm, words, problems_file, tmp_path):
    (tmp_path / "out").mkdir()
    (inside := tmp_path / "out" / "mine.jsonl").write_bytes(problems_file.read_bytes())
    for flag in ("--problems", "--validation", "--replay"):
        status, _, err = prm(*instead(words, flag, inside, "--overwrite"))
        assert status == 2 and "is in the output folder" in err and inside.exists()


def test_a_dry_run_prints_its_plan_and_retrains_at_the_policy_s_stage(
    tiny_folder, make_prm, tmp_path, capsys
):
    (tmp_path / "problems").write_text('{"prompt": "1 + 2", "answer": "3"}')
    words = ["selfplay", "--problems", tmp_path / "problems", "--policy", tiny_folder, "--model", make_prm()]
    words += ["--dry-run", "--nproc", 4, "selfplay.zero=3"]
    assert main(list(map(str, words))) == 0 and "fits" in capsys.readouterr().out.lower()
    assert SelfPlayConfig(zero=3).sharing_ranks(TrainConfig()).zero == 3
    assert SelfPlayConfig(zero=3).sharing_ranks(TrainConfig(zero=0)).zero == 0
