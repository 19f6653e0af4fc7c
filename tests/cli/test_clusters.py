"""Self-play on several GPUs and nodes, and the files in deploy/."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from prm.tasks import arithmetic
from prm_serve.config import DeployConfig
from prm_serve.server import free_port
from tests.processes import titled
from tests.train.plays import assert_same_policy, play
from tests.train.runs import metrics

ROOT = Path(__file__).parents[2]
SETTINGS = {"rounds": 1, "updates": 6, "problems": 4, "group_size": 4, "lr": 1e-4, "retrain_updates": 2}
SETTINGS |= {"label": {"rollouts": 2, "samples": 4}}
# Two nodes of one task each. It lists them, and tells how each ended.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE='1(x2)' SLURM_STEP_NODELIST='127.0.0.[1-2]'
for node in 0 1; do
    SLURM_NODEID=$node SLURM_PROCID=$node SLURM_LOCALID=0 "$@" &
    tasks+=($!)
done
echo "${tasks[@]}" > "$(dirname "$0")/tasks"
for task in "${tasks[@]}"; do wait "$task"; echo "status $?" >&2; done
"""


@pytest.fixture(scope="module")
def model(make_prm):
    return make_prm()


@pytest.fixture(scope="module")
def alone(policy, model, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    play(policy, model, arithmetic.generate(8, seed=0), out, held_out=0, **SETTINGS)
    return out


@pytest.fixture
def words(policy, model, problems_file, tmp_path):
    flags = "--problems", problems_file, "--policy", policy, "--model", model, "--out", tmp_path / "out"
    sizes = "sampling={max_new_tokens: 48, batch_size: 256}", "train={lr: 0.001, validation: 0.3}"
    return "selfplay", *map(str, flags), f"selfplay={json.dumps(SETTINGS)}", *sizes


@pytest.fixture
def sbatch(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "prm").write_text(f'#!/bin/bash\nexec "{sys.executable}" -m prm_cli "$@"\n')
    for name in ("srun", "prm"):
        (tmp_path / name).chmod(0o755)

    def submit(*words):
        job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}
        job |= {"SLURM_NTASKS": "2", "WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": ""}
        command, pipe = ["bash", ROOT / "deploy" / "slurm.sbatch", *words], subprocess.PIPE
        return subprocess.Popen(command, env=os.environ | job, stdout=pipe, stderr=pipe, text=True)

    return submit


def test_self_play_on_two_nodes_under_the_slurm_script(sbatch, words, alone, survivors, tmp_path):
    printed, err = sbatch(*words, "--json", "selfplay.zero=2").communicate(timeout=600)
    assert err.count("status 0") == 2, err
    (summary,) = map(json.loads, printed.splitlines())
    assert summary["rounds"][0]["retraining"]["updates"] == 2 and survivors(wait=10) == []
    assert json.loads((tmp_path / "out" / "training.json").read_text())["settings"]["ranks"] == 2
    assert_same_policy(tmp_path / "out", alone, 2e-5)


def test_every_node_ends_when_slurm_stops_self_play(sbatch, words, survivors, wait_until, tmp_path):
    without_prm = [word for word in words if word not in ("--model", words[words.index("--model") + 1])]
    job, out = sbatch(*without_prm, "selfplay.advantage=outcome", "selfplay.updates=999"), tmp_path / "out"
    wait_until(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size, job)
    subprocess.run(["bash", "-c", f"kill {(tmp_path / 'tasks').read_text()}"], check=True)
    err = job.communicate(timeout=120)[1]
    assert err.count("status 143") == 2 and "Traceback" not in err, err
    assert (out / "state" / f"update-{2 * len(metrics(out))}").is_dir()


def test_self_play_divides_eight_gpus(prm, words, alone, survivors, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "10,11,12,13,14,15,16,17")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    port, ended, seen = free_port(), threading.Event(), {}

    def watch():
        while len(seen) < 2 and not ended.wait(0.5):
            with suppress(httpx.HTTPError, ValueError, LookupError):
                reply = httpx.get(f"http://127.0.0.1:{port}/v1/model", trust_env=False, verify=False)
                seen["replica"] = sorted(reply.json()["replicas"][0]["gpus"])
            for process in survivors():
                with suppress(psutil.Error):
                    if titled("ray::SamplingWorker", [process]):
                        seen["sampling"] = process.parent().environ()["CUDA_VISIBLE_DEVICES"]

    threading.Thread(target=watch).start()
    try:
        status, _, err = prm(*words, "--nproc", 2, "serve.gpus=5", f"serve.port={port}")
    finally:
        ended.set()
    assert status == 0, err
    assert seen == {"replica": ["13", "14", "15", "16", "17"], "sampling": "12"}
    assert_same_policy(tmp_path / "out", alone, 2e-5)


def test_the_slurm_script_takes_only_commands_that_have_ranks(sbatch):
    job = sbatch("serve")
    assert "train|selfplay" in job.communicate()[1] and job.returncode == 2


def test_the_kuberay_manifest_fits_the_service_and_the_image():
    from ray.serve.schema import ServeDeploySchema

    spec = yaml.safe_load((ROOT / "deploy" / "kuberay.yaml").read_text())["spec"]
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
    config, cluster = DeployConfig.checked(application.args), spec["rayClusterConfig"]
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    (workers,) = cluster["workerGroupSpecs"]
    head, worker = (part["template"]["spec"]["containers"][0] for part in (cluster["headGroupSpec"], workers))
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == config.gpus
    assert workers["maxReplicas"] >= config.max_replicas
    assert all("PRM_API_KEY" in [one["name"] for one in pod["env"]] for pod in (head, worker))
