"""The one way to a Ray: the user's own, or a local one that is private and silent towards the network."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from prm.cluster.processes import descendants, is_running, kill
from prm.errors import InputError, PRMError
from prm.runtime.process_state import restoring, showing_gpus

# The processes on this machine without which the Ray in use cannot work.
_vital: list[psutil.Process] = []
# Unless it is told this, Ray shows every GPU to an actor that asked for none.
HIDE_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
_PRIVATE = "PRM_PRIVATE_RAY"


@contextmanager
def local_ray(gpus: str | None = None, **options: Any) -> Iterator[None]:
    """Run a Ray of our own for the block, and leave none of its processes behind.

    It has the `gpus`, or else those in CUDA_VISIBLE_DEVICES. `options` are for `ray.init`. The environment is
    changed until the block ends.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise PRMError(
            "This process is already connected to a Ray cluster, so it cannot start another. To use that "
            "cluster, set `cluster` to `auto`."
        )
    # Socket paths are limited to about 100 bytes, which a deep TMPDIR would exceed.
    with (
        tempfile.TemporaryDirectory(prefix="prm-", dir="/tmp", ignore_cleanup_errors=True) as private,
        _own_environment(),
    ):
        _isolate()
        os.environ.update(HIDE_GPUS | {_PRIVATE: "1"})
        if dashboard := bool(options.get("include_dashboard")):
            # Without this file, the dashboard asks the cloud metadata addresses, whatever its settings.
            Path(private, "ray_bootstrap_config.yaml").write_text("{}\n")
            os.environ["HOME"] = private
        import ray

        _reread_environment()
        others = descendants()
        try:
            # Only requests and replies pass through the object store. Ray opens its own folder to everyone.
            ours = {
                "include_dashboard": False,
                "object_store_memory": 256 * 2**20,
                "_temp_dir": f"{private}/r",
                "num_gpus": len(gpus.split(",")) if gpus else None,
            }
            with _without_idle_helpers(dashboard), showing_gpus(gpus):
                _connect("local", **ours | options)
            _vital.extend(process for process in descendants() - others if _is_called(process, "gcs_server"))
            yield
        finally:
            started = descendants() - others
            try:
                if not ray.is_initialized():
                    kill(started)  # half started, it would launch agents and then orphan them in its shutdown
                _disconnect()
            finally:
                # Ray's workers and agents outlive its shutdown by some seconds.
                kill(started)


def is_private() -> bool:
    return _PRIVATE in os.environ


def require_alive() -> None:
    """Call it while waiting for Ray, which would wait for its own dead parts for ever."""
    if not all(map(is_running, _vital)):
        raise PRMError("Ray has died, or was told to stop. Run the command again to resume.")


def keep_replica_on_loopback() -> None:
    """For a Serve deployment's constructor. Serve would open its gRPC port on every interface."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        listen = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Use the user's running Ray for the block, and leave it running."""
    if address == "local":
        raise InputError(
            "`local` is not a cluster's address. To run Ray on this machine, set a number of workers and "
            "no cluster."
        )
    if _is_connected(address):
        yield
        return
    with _own_environment():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address.rpartition(":")[0] in ("127.0.0.1", "localhost"):
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        _knock(address)
        _reread_environment()
        try:
            _connect(address)
        except Exception as error:  # of authentication, versions or the network; they share no base class
            raise PRMError(f"Cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield
        finally:
            _disconnect()


def _is_connected(address: str) -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and address in ("auto", ray.get_runtime_context().gcs_address))


def _connect(address: str, **options: Any) -> None:
    """Starts a Ray if the address is "local", and otherwise joins one."""
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **options)
    if callable(on_sigterm):
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a crash report
    if not address.startswith("ray://"):
        node = f"--node_id={ray.get_runtime_context().get_node_id()}"
        raylets = (process for process in psutil.process_iter(["cmdline"]) if _is_called(process, "raylet"))
        _vital.extend(process for process in raylets if node in (process.info["cmdline"] or ()))


def _disconnect() -> None:
    import ray

    try:
        ray.shutdown()
    finally:
        _vital.clear()


def _is_called(process: psutil.Process, name: str) -> bool:
    with suppress(psutil.Error):
        return process.name() == name
    return False


def _reread_environment() -> None:
    """Ray reads these at import, which may have been before they were set."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, sys.platform == "linux"
    )
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _without_idle_helpers(dashboard: bool) -> AbstractContextManager[object]:
    """`ray.init` has no option against three processes that cost a second each and do nothing here.

    They are the autoscaler, the forwarder of logs to the driver, and a dashboard that is switched off.
    """
    from ray._private.node import Node

    names = ["start_monitor", "start_log_monitor", *([] if dashboard else ["start_api_server"])]
    idle: dict[str, Any] = dict.fromkeys(names, lambda *_, **__: None)
    return mock.patch.multiple(Node, **idle)


def _knock(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"No Ray cluster answers at {address} ({error}). Check that it is running, and give its "
                "head node as HOST:PORT."
            ) from None


@contextmanager
def _own_environment() -> Iterator[None]:
    try:
        with restoring():
            yield
    finally:
        if "ray" in sys.modules:
            _reread_environment()


def _isolate() -> None:
    # On a busy machine Serve would kill its proxy for being slow to start.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    os.environ.setdefault("RAY_worker_niceness", "0")  # or whatever else runs here starves the workers
    # Only a dashboard would read these.
    os.environ.setdefault("RAY_enable_metrics_collection", "0")
    os.environ.setdefault("RAY_task_events_report_interval_ms", "0")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.pop("SERVE_SOCKET_REUSE_PORT_ENABLED", None)  # or Serve cannot take a port that we held for it
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        # Despite its name, this binds Ray to loopback on Linux too, and stops it probing a public address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # After `kill -9`, its agents wait this long for a head that will not come back.
        RAY_gcs_rpc_server_reconnect_timeout_s="15",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
