"""However a command ends, none of its processes stay."""

import json
import os
import re
import signal
import time
from contextlib import suppress

import psutil
import pytest

from prm_serve.server import free_port


def ray_is_up(survivors):
    time.sleep(0.1)  # listing processes is costly
    return any("raylet" in process.info["cmdline"][0] for process in survivors() if process.info["cmdline"])


@pytest.fixture
def self_play(start, players, tmp_path, survivors):
    return lambda *overrides: start("selfplay", *players, "--out", tmp_path / "out", *overrides)


def test_an_error_during_self_play_keeps_the_round_s_policy(prm, players, survivors, tmp_path):
    faulty = "selfplay.updates=1", "selfplay.label.on_cut_off=raise", "sampling.max_new_tokens=8"
    status, _, err = prm("selfplay", *players, "--out", tmp_path / "out", *faulty)
    assert (status, survivors()) == (1, []) and "prm: error: A completion was cut off" in err
    assert (tmp_path / "out" / "policy" / "model.safetensors").exists()


@pytest.mark.parametrize(("number", "grace"), [(signal.SIGINT, 0), (signal.SIGKILL, 30)])
def test_a_signal_while_ray_starts(unforked, self_play, survivors, wait_until, number, grace):
    process = self_play()
    wait_until(lambda: ray_is_up(survivors), process)
    os.killpg(process.pid, number)
    process.wait(timeout=60)
    assert [p.info["cmdline"] for p in survivors(wait=grace)] == []


@pytest.mark.parametrize(
    ("whom", "flags", "status"),
    [
        ("everyone", ["--nproc", 2], 143),
        ("raylet", [], 1),
        ("raylet", ["--workers", 1, "selfplay.advantage=outcome"], 1),
    ],
    ids=str,
)
def test_self_play_saves_and_leaves_when_its_parts_die(
    self_play, survivors, wait_until, tmp_path, whom, flags, status
):
    process, metrics = self_play("selfplay.updates=1000", *flags), tmp_path / "out" / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text(), process)
    folders = ray_folders(survivors)
    for one in survivors():
        with suppress(psutil.NoSuchProcess):
            one.terminate() if whom == "everyone" else one.name() == "raylet" and one.kill()
    _, err = process.communicate(timeout=90)
    assert process.returncode == status and "Traceback" not in err, err
    assert "Intact" in err or "Stopped after" in err, err
    (state,) = (tmp_path / "out" / "state").glob("update-*")
    assert json.loads((state / "note.json").read_text())["update"] >= metrics.read_text().count("\n")
    assert survivors(wait=5) == [] and folders and not any(map(os.path.exists, folders))


def test_a_service_holds_its_port_stays_on_loopback_and_ends_with_its_raylet(
    unforked, start, prm, make_prm, survivors, wait_until
):
    words = "serve", "--model", make_prm(), "--port", free_port()
    service = start(*words)
    wait_until(lambda: ray_is_up(survivors), service)
    status, _, err = prm(*words)  # the first does not listen yet
    assert status == 2 and "Cannot listen" in err
    assert "Serving" in service.stdout.readline()
    sockets = [one for process in survivors() for one in process.net_connections() if one.status == "LISTEN"]
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
    folders = ray_folders(survivors)
    next(process for process in survivors() if process.name() == "raylet").kill()
    _, err = service.communicate(timeout=90)
    assert service.returncode == 1 and "Ray has died" in err and "Traceback" not in err
    assert survivors(wait=5) == [] and folders and not any(map(os.path.exists, folders))


def ray_folders(survivors):
    return set(re.findall(r"/tmp/prm-\w+", str([process.info["cmdline"] for process in survivors()])))
