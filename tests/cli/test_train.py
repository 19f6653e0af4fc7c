"""`prm train` as it is launched."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from prm import Scorer
from prm.io.files import write_records
from prm_cli.main import main
from prm_serve.server import free_port
from tests.cli.words import instead
from tests.site.fork_server import real
from tests.train.runs import metrics, weights

BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def labels(toy_traces, tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.jsonl"
    write_records(path, toy_traces)
    return path


@pytest.fixture(scope="module")
def words(labels, tiny_folder):
    settings = ["train.batch_size=8", "train.eval_every=10", "train.save_every=7", "train.precision=fp32"]
    return ["train", "--data", str(labels), "--model", str(tiny_folder), "--max-steps", "60", *settings]


@pytest.fixture(scope="module")
def unbroken(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main([*words, "--out", str(out)]) == 0
    return out


def assert_same(out, unbroken):
    torch.testing.assert_close(weights(out), weights(unbroken), atol=2e-6, rtol=0)
    ours, theirs = ([row["loss"] for row in metrics(folder)] for folder in (out, unbroken))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert weights(out)["weight"].abs().max() > 1e-4  # the head began at zero


def rows(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0


def test_two_ranks_go_on_after_kill_9_ctrl_c_and_sigterm(
    prm, start, words, unbroken, survivors, wait_until, tmp_path
):
    command = (*words, "--out", tmp_path, "--nproc", 2, "--zero", 3)
    for after, number, send, status in (9, signal.SIGKILL, os.kill, -9), (16, signal.SIGINT, os.killpg, 130):
        process = start(*command)
        wait_until(lambda after=after: rows(tmp_path) >= after, process)
        send(real(process.pid), number)
        out, err = process.communicate(timeout=120)
        assert (process.returncode, out, survivors(wait=10)) == (status, "", []) and "Traceback" not in err
    assert (tmp_path / "state" / f"update-{rows(tmp_path)}").is_dir()

    def terminate():
        while not ended.wait(0.02):
            if rows(tmp_path) >= 29:
                return os.kill(os.getpid(), signal.SIGTERM)

    ended = threading.Event()
    threading.Thread(target=terminate).start()
    try:
        with pytest.raises(SystemExit, match="143"):
            prm(*command)
    finally:
        ended.set()
    assert (tmp_path / "state" / f"update-{rows(tmp_path)}").is_dir() and rows(tmp_path) < 60
    assert prm(*command)[1][0]["updates"] == 60
    assert_same(tmp_path, unbroken)


def test_one_rank_saves_at_sigterm(start, prm, words, unbroken, wait_until, tmp_path):
    process = start(*words, "--out", tmp_path, "train.save_every=null")
    wait_until(lambda: rows(tmp_path), process)
    process.terminate()
    assert f"Stopped after update {process.wait(60) and rows(tmp_path)}" in process.communicate()[1]
    done, (status, _, err) = rows(tmp_path), prm(*words, "--out", tmp_path)
    assert status == 0 and f"Resuming after update {done} of 60" in err
    assert_same(tmp_path, unbroken)


def two_nodes(launcher, words, folder):
    """Each node is a launcher of its own on loopback. Gives the one summary that they print."""
    (folder / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    flags = {
        "torchrun": ["--nnodes=2", "--nproc-per-node=1", "--local-addr=127.0.0.1"],
        "deepspeed": [f"--hostfile={folder / 'hosts'}", "--no_ssh"],
    }[launcher] + ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    nodes = [
        subprocess.Popen(
            [
                BIN / launcher,
                *flags,
                f"--node_rank={node}",
                "--module",
                "prm_cli",
                *map(str, words),
                "--json",
            ],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"},
        )
        for node in range(2)
    ]
    printed = "".join(node.communicate(timeout=300)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    (summary,) = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return summary


def test_torchrun_on_two_nodes(unforked, words, unbroken, survivors, tmp_path):
    assert two_nodes("torchrun", [*words, "--zero", 2, "--out", tmp_path / "out"], tmp_path)["updates"] == 60
    assert_same(tmp_path / "out", unbroken)


def test_the_two_node_recipe_under_deepspeed_with_a_hostfile(labels, tiny_folder, survivors, tmp_path):
    words = [
        "train",
        "--config",
        "two-nodes",
        "--data",
        labels,
        "--model",
        tiny_folder,
        "--out",
        tmp_path / "out",
    ]
    assert two_nodes("deepspeed", words, tmp_path)["updates"] == 1
    assert json.loads((tmp_path / "out" / "training.json").read_text())["settings"]["ranks"] == 2
    assert Scorer.load(tmp_path / "out").score([{"prompt": "1", "steps": ["2"]}])[0].reward != 0.5


@pytest.mark.parametrize(("recipe", "ranks"), [("qwen-1.5b-lora", 1), ("qwen-7b-32k", 2)])
def test_a_recipe_with_a_tiny_model(prm, labels, tiny_folder, tmp_path, recipe, ranks):
    words = (
        "--config",
        recipe,
        "--data",
        labels,
        "--model",
        tiny_folder,
        "--out",
        tmp_path,
        "--nproc",
        ranks,
    )
    status, (summary,), _ = prm("train", *words)
    assert status == 0 and summary["examples"] + summary["validation_traces"] == 120
    assert Scorer.load(tmp_path).score([{"prompt": "1", "steps": ["2"]}])[0].reward != 0.5


def test_a_dry_run_needs_no_weights(prm, words, unbroken, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    _, (plan,), _ = prm(
        *instead(words, "--model", model, "--dry-run", "--out", tmp_path / "out", "train.epochs=1")
    )
    assert plan["tokens_in_an_epoch"] == sum(row["tokens"] for row in metrics(unbroken)[: plan["updates"]])
    assert plan["parameters"] == sum(value.numel() for value in weights(unbroken).values())
    assert not (tmp_path / "out").exists()
    assert "past the limit" in prm(*words, "--dry-run", "train.max_tokens=20")[2]

    config = {"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
    config |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    (model / "config.json").write_text(json.dumps(config))
    large = "train", "--data", words[2], "--model", model, "--dry-run", "train.gpu_gib=80"
    _, (plan,), _ = prm(*large, "--config", "qwen-7b-32k")
    output = 152064 * 3584  # frozen
    assert plan["parameters"] == 7_615_616_512 + 3585 == plan["trained_parameters"] + output
    parts = plan["memory_estimate_gib"]
    assert plan["fits"] and parts["weights"] == pytest.approx(2 * plan["parameters"] / 8 / 2**30, abs=1e-3)
    assert parts["each_device"] == pytest.approx(sum(list(parts.values())[:4]), abs=0.01)

    _, (plan,), said = prm(*large)
    assert not plan["fits"] and "too much for one of 80" in said
    changes = [advice.partition(" needs")[0].split() for advice in plan["advice"]]
    assert changes == [
        ["train.lora.rank=16"],
        ["train.zero=2", "train.offload=optimizer"],
        ["train.zero=3", "train.nproc=4"],
    ]
    for change in changes:
        assert prm(*large, *change)[1][0]["fits"]


def test_the_outcome_loss_takes_solutions_without_step_labels(prm, tiny_folder, tmp_path):
    (tmp_path / "rows").write_text(
        json.dumps({"prompt": "1", "responses": ["2\n3", "4"], "correct": [True, False]})
    )
    words = (
        "--data",
        tmp_path / "rows",
        "--model",
        tiny_folder,
        "--out",
        tmp_path / "out",
        "train.loss=outcome",
    )
    assert prm("train", *words)[1][0]["labelled_steps"] == 2


def test_export(prm, unbroken, labels, tmp_path):
    assert (
        prm("export", "--model", unbroken, "--out", tmp_path)[1][0]["architecture"]
        == "LlamaForTokenClassification"
    )
    ours, plain = (prm("score", "--model", model, "--data", labels)[1] for model in (unbroken, tmp_path))
    assert [row["reward"] for row in plain] == pytest.approx([row["reward"] for row in ours], abs=1e-5)
    assert "| `kept_update` | 60 |" in (tmp_path / "README.md").read_text()


def test_only_train_runs_under_a_launcher(prm, words, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    assert "RANK is not set" in prm(*words, "--out", tmp_path)[2]
    for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "0")
    assert "Only `prm train`" in prm("quickstart", "--out", tmp_path)[2]
    assert "nproc is 3" in prm(*words, "--out", tmp_path, "--nproc", 3)[2]
