"""The one way to start a local Ray: private, authenticated, and silent towards the network."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prm.errors import PRMError
from prm.processes import descendants, kill


@contextmanager
def local_ray() -> Iterator[None]:
    """Run a Ray of our own for the block, and leave none of its processes behind.

    Ray reads these settings at import, so import it only inside the block. This changes the environment of
    the process for good, `HOME` included: give Ray a process of its own.
    """
    if "ray" in sys.modules:
        raise PRMError("Ray was imported before local_ray(), too early to keep it off the network.")
    # Socket paths are limited to about 100 bytes, which a deep TMPDIR would exceed.
    with tempfile.TemporaryDirectory(prefix="prm-", dir="/tmp", ignore_cleanup_errors=True) as home:
        _isolate(Path(home))
        import ray

        others, on_sigterm = descendants(), signal.getsignal(signal.SIGTERM)
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                object_store_memory=256 * 2**20,  # only requests and replies pass through it
                _temp_dir=home,
            )
            if callable(on_sigterm):
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a crash report
            yield
        finally:
            started = descendants() - others
            try:
                ray.shutdown()
            finally:
                # Ray's workers and agents outlive its shutdown by some seconds.
                kill(started)


def _isolate(home: Path) -> None:
    # Without this file Ray asks the cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        # Despite its name, this binds Ray to loopback on Linux too, and stops it probing a public address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
