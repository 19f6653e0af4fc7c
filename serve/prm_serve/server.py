"""Running the service in this process, on a Ray of its own."""

import ipaddress
import logging
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prm.cluster import local_ray
from prm.errors import InputError, PRMError
from prm.model.families import find_prm
from prm_serve.config import ServeConfig
from prm_serve.swapping import Pointer


@contextmanager
def serving(model: str | Path, config: ServeConfig, admin_key: str | None = None) -> Iterator[str]:
    """Serve for the length of the block, which gets the URL once the model can score."""
    folder = find_prm(model, config)
    models_dir = config.models_dir and config.models_dir.absolute()
    if models_dir and not models_dir.is_dir():
        raise InputError(f"serve.models_dir: there is no folder {models_dir}.")
    host, port = _address(config)
    config = config.model_copy(
        update={"models_dir": models_dir, "threads": config.threads or _threads(config)}
    )

    with tempfile.TemporaryDirectory() as state, local_ray():
        from ray import serve
        from ray.exceptions import RayError

        from prm_serve.app import APP_NAME, build

        pointer = Pointer(Path(state) / "model")
        pointer.write(folder)
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
        except (RayError, TimeoutError) as error:
            raise PRMError(f"Ray Serve did not start; the machine may be overloaded. {error}") from None
        try:
            serve.run(build(pointer, config, admin_key), name=APP_NAME, logging_config=quiet)
        except RuntimeError as error:
            statuses = serve.status().applications.values()
            cause = "\n".join(part.message for app in statuses for part in app.deployments.values())
            # Ray hands back the replica's failure only as the text of a traceback.
            if mistake := re.search(r"InputError: (.*)", cause):
                raise InputError(mistake[1]) from None
            raise PRMError(f"The service did not start: {error} {cause}") from None
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _threads(config: ServeConfig) -> int:
    """Ray would give each replica one thread, however many cores are idle."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, (int(asked) if asked.isdigit() else cores) // config.replicas)


def _address(config: ServeConfig) -> tuple[str, int]:
    host = "127.0.0.1" if config.host == "localhost" else config.host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise InputError(f"serve.host must be an IP address or localhost, not {host!r}.") from None
    if not address.is_loopback and not config.public:
        raise InputError(
            f"On {host}, anyone who can reach this machine could score. To allow it: serve.public=true"
        )
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        with socket.create_server((host, config.port), family=family) as probe:
            return host, probe.getsockname()[1]
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {config.port}: {error.strerror}.") from None
