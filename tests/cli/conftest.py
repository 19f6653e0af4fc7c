import json
import signal
import subprocess
import sys
import time

import pytest

from prm.io.files import write_records
from prm.tasks import arithmetic
from prm_cli.main import main


@pytest.fixture
def prm(capsys):
    """Runs the command in this process; gives its status, its JSON lines and its stderr."""

    def run(*words):
        status = main([*map(str, words), "--json"])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.fixture
def start():
    """Starts the command as a terminal would: in a process group of its own."""

    def run(*words, under=()):
        command = [*under, sys.executable, "-m", "prm_cli", *map(str, words)]
        pipe = subprocess.PIPE
        # If the tests run as a background job, their children would inherit an ignored Ctrl-C.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True)
        finally:
            signal.signal(signal.SIGINT, before)

    return run


@pytest.fixture(scope="session")
def problems_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("problems") / "problems.jsonl"
    write_records(path, arithmetic.generate(8, seed=0))
    return path


@pytest.fixture
def wait_until():
    def wait(ready, process):
        deadline = time.monotonic() + 600
        while not ready():
            assert process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


@pytest.fixture
def players(policy, problems_file, make_prm):
    """The words that `search` and `selfplay` share."""
    sources = "--model", make_prm(), "--policy", policy, "--problems", problems_file
    return *sources, "sampling.max_new_tokens=48"
