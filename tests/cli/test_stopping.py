"""However a command ends, none of its processes stay."""

import os
import signal
import time

import pytest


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
def test_a_signal_while_ray_starts(self_play, survivors, wait_until, number, grace):
    process = self_play()
    wait_until(lambda: ray_is_up(survivors), process)
    os.killpg(process.pid, number)
    process.wait(timeout=60)
    assert [p.info["cmdline"] for p in survivors(wait=grace)] == []
