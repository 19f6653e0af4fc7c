"""What keeps the whole suite short on two cores."""

import ctypes
import gc
import os
import platform
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.site import fork_server

gc.set_threshold(500_000)  # see site/sitecustomize.py

TESTS = Path(__file__).parent
# Each group shares costly fixtures, and so one worker; any other file is a group of its own.
# Longest first, so that the workers end together.
GROUPS = [
    ("cli/test_train.py", "train/test_selfplay_runs.py", "train/test_ranks.py", "train/test_preferences.py"),
    ("serve/",),
    ("cli/test_serve.py",),
    ("test_guides.py",),
    ("cli/test_selfplay_command.py",),
    ("cli/test_clusters.py",),
    ("train/test_families.py",),
    ("train/test_memory_plan.py",),
    ("cli/test_stopping.py",),
    ("cli/test_critics.py",),
    ("kernels/test_step_",),
    ("cli/test_pipeline.py",),
    ("cli/test_label_runs.py",),
    ("cli/test_study.py",),
    ("kernels/test_compile.py",),
    ("train/test_training.py",),
]


def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return

    def group(item):
        path = item.path.relative_to(TESTS).as_posix()
        found = ((place, paths[0]) for place, paths in enumerate(GROUPS) if path.startswith(paths))
        return next(found, (len(GROUPS), path))

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)[1]))
    items.sort(key=group)


@pytest.fixture(autouse=True)
def _short_collections():
    """Training collects garbage often, and would walk everything that was ever imported each time."""
    gc.collect()
    gc.freeze()


# With Ray's own, an idle service takes a sixth of a core.
SLOW_TIMERS = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # it has inherited all this
        return
    paths = [str(TESTS / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(SLOW_TIMERS, PYTHONPATH=os.pathsep.join(paths))
    if not config.getoption("numprocesses", None):
        return
    os.environ["OMP_NUM_THREADS"] = "1"  # threads that spin while they wait would starve the other workers
    if sys.platform == "linux":
        _ask_for_longer_turns()
        folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
        os.environ.update({fork_server.FOLDER: folder.name, fork_server.BY_PIPE: "1"})
        # Ray writes a worker's title over its arguments, so these leave room.
        command = [sys.executable, fork_server.__file__, " " * 200]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        for cleanup in (folder.cleanup, server.wait, server.kill):
            config.add_cleanup(cleanup)


def _ask_for_longer_turns():
    """By default, busy processes swap every millisecond or two, and spend a tenth of that refilling caches.

    Children inherit the 12 ms. Linux before 6.12 ignores it.
    """
    if sched_setattr := {"x86_64": 314, "aarch64": 274}.get(platform.machine()):
        wish = struct.pack("IIQiIQQQ", 48, os.sched_getscheduler(0), 0, os.nice(0), 0, 12_000_000, 0, 0)
        ctypes.CDLL(None).syscall(sched_setattr, 0, wish, 0)


@pytest.fixture
def unforked(monkeypatch):
    """For a test of how processes start and end."""
    for name in (fork_server.FOLDER, fork_server.BY_PIPE):
        monkeypatch.delenv(name, raising=False)
