"""What keeps the whole suite short on two cores."""

import gc
import os
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # threads that spin while they wait would starve the other workers

gc.set_threshold(500_000)  # see SITECUSTOMIZE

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


# Collections during torch's import, and the last ones at exit, are a quarter of a short process's time.
# The quickstart and a launcher's ranks end as a user's do, to show any crash at exit.
# Each of Serve's workers would import pandas only because it is there; the `serve` extra has none.
# DeepSpeed would import torch's compiler, for an optimiser that we do not use.
SITECUSTOMIZE = """
import atexit, gc, os, sys
gc.set_threshold(500_000)
if "RANK" not in os.environ:
    atexit.register(gc.freeze)
if any(word.endswith("default_worker.py") for word in sys.orig_argv[:2]):
    sys.modules["pandas"] = None
if "prm_cli" in sys.orig_argv:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
"""
# With Ray's own, an idle service takes a sixth of a core.
SLOW_TIMERS = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}


@pytest.fixture(scope="session", autouse=True)
def _quick_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        for name, value in SLOW_TIMERS.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def forked_ranks(_quick_processes):
    """Our ranks come from a server that has done their imports. Those of a started command are spawned."""
    import torch

    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not torch.cuda.is_available():
            patch.setattr("prm_train.engine.ranks.START_METHOD", "forkserver")
            llama = "transformers.models.llama.modeling_llama"
            forkserver.set_forkserver_preload(
                ["prm_train.selfplay.run", "deepspeed", "peft", "datasets", llama]
            )
            with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1"):
                forkserver.ensure_running()
        yield
