"""Running the service from this process: on a Ray of its own, or on the user's."""

import ipaddress
import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TextIO

from prm.cluster import joined_ray, local_ray, require_alive
from prm.errors import InputError, PRMError
from prm.scorers.named import pinned
from prm.settings import is_local
from prm_serve.config import ServeConfig
from prm_serve.routes.keys import Keys

_QUIET = {"log_level": "ERROR", "enable_access_log": False}


@dataclass(frozen=True)
class Service:
    url: str
    _gateway: Any
    _log: TextIO | None
    _copier: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def watch(self) -> NoReturn:
        """Passes the log on until a signal ends that, or Ray dies."""
        while True:
            time.sleep(0.5)
            require_alive()
            self.copy_log()

    def copy_log(self) -> None:
        """In another thread, where no signal can come between taking lines and writing them."""
        self._copier.submit(self._copy_log).result()

    def _copy_log(self) -> None:
        if self._log and (lines := self.ask("log_lines", 15)):
            with suppress(OSError):  # a full disk must not end the service
                print(*lines, sep="\n", file=self._log, flush=True)

    def ask(self, method: str, seconds: float) -> Any:
        """None if the gateway does not answer."""
        deadline = time.monotonic() + seconds
        with suppress(Exception):  # Ray itself may be what has failed
            require_alive()
            call = getattr(self._gateway, method).remote()
            while time.monotonic() < deadline:
                with suppress(TimeoutError):
                    return call.result(timeout_s=0.5)
                require_alive()
        return None


@contextmanager
def serving(
    model: str | Path, config: ServeConfig, keys: Keys, log: TextIO | None = None, gpus: str | None = None
) -> Iterator[Service]:
    """Serve for the length of the block, which begins once the model can score.

    At its end, requests in flight are answered first. A private Ray has only the `gpus`, if any are named.
    """
    host = _host(config, keys)
    if config.policy:
        config.require_usual_search()
    if config.cluster:
        ray = joined_ray(config.cluster)
    else:
        pinned(model, config)
        if config.models_dir and not config.models_dir.is_dir():
            raise InputError(f"serve.models_dir: there is no folder {config.models_dir}.")
        if config.has_local_policy and is_local(policy := str(config.policy)) and not Path(policy).is_dir():
            raise InputError(f"There is no folder at {policy}, which was given as the policy.")
        ray, config = local_ray(_visible_gpu(config.device) or gpus), _on_this_machine(config, host)
    with _claimed(host, 0 if config.cluster else config.port), ray, ExitStack() as stack:
        from ray import serve

        from prm_serve.app import build, replica_gpus, require_gpus, without_idle_gpus

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        config = config.but(
            gpus=replica_gpus(without_idle_gpus(str(model), config), private=not config.cluster)
        )
        try:
            require_gpus(config)
        except InputError as error:
            if not config.cluster:
                raise
            logging.getLogger(__name__).warning(
                "%s Waiting for the cluster to grow. To use CPUs, set serve.gpus=0.", error
            )
        application = build(str(model), config, keys, log_collected=log is not None)
        url = _start_http(config, host, stack)
        try:
            gateway = serve.run(
                application, name=config.name, route_prefix=_prefix(config), logging_config=_QUIET
            )
        except (RuntimeError, ValueError) as error:
            raise _start_failure(config.name, error) from None
        service = Service(url + _prefix(config).rstrip("/"), gateway, log)
        try:
            yield service
        finally:
            if config.drain_seconds:
                service.ask("drain", config.drain_seconds + 5)
                time.sleep(0.5)  # for the proxy to pass the last replies on
            service.copy_log()


@contextmanager
def _claimed(host: str, port: int) -> Iterator[None]:
    """Serve takes seconds to listen, and then lets a second server share its port.

    The UDP port of the same number is the lock, since it needs no file and goes with the process.
    """
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as lock:
        try:
            if port:
                lock.bind((host, port))
        except OSError as error:
            raise InputError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another serve.port or "
                "serve.host."
            ) from None
        yield


def _start_http(config: ServeConfig, host: str, stack: ExitStack) -> str:
    """On the user's Ray, Serve may be running already: it then keeps its address, and is left running."""
    from ray import serve
    from ray.exceptions import RayError
    from ray.serve.context import _get_global_client

    before = serve.status() if config.cluster else None
    if before and config.name in before.applications:
        raise InputError(f"The cluster already has an application {config.name!r}. Set another serve.name.")
    if not (before and before.proxies):
        if config.cluster:
            stack.callback(lambda: serve.status().applications or serve.shutdown())
        try:
            serve.start("HeadOnly", {"host": host, "port": config.port}, logging_config=_QUIET)
        except (RayError, TimeoutError, RuntimeError) as error:
            if "Failed to bind" in str(error):
                raise InputError(
                    f"Cannot listen on {host}, port {config.port}: it may be taken. Choose another "
                    "serve.port."
                ) from None
            raise PRMError(f"Ray Serve did not start; the machine may be overloaded. {error}") from None
    if config.cluster:
        stack.callback(serve.delete, config.name)
    http = _get_global_client().http_config
    return f"http://[{http.host}]:{http.port}" if ":" in http.host else f"http://{http.host}:{http.port}"


def _prefix(config: ServeConfig) -> str:
    return "/" if config.name == ServeConfig.model_fields["name"].default else f"/{config.name}"


def _start_failure(name: str, error: Exception) -> PRMError:
    from ray import serve

    status = serve.status().applications.get(name)
    cause = "\n".join(part.message for part in status.deployments.values()) if status else ""
    # Ray hands back the replica's failure only as the text of a traceback.
    if mistake := re.search(r"InputError: (.*)", cause):
        return InputError(mistake[1])
    if refusal := re.search(r"(?:ServiceError|Unreachable): (.*)", cause):  # of the policy's server
        return PRMError(refusal[1])
    return PRMError(f"The service did not start: {error} {cause}")


def _host(config: ServeConfig, keys: Keys) -> str:
    host = "127.0.0.1" if config.host == "localhost" else config.host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise InputError(f"serve.host must be an IP address or localhost, not {host!r}.") from None
    if not (address.is_loopback or keys.api or config.public):
        raise InputError(
            f"On {host}, anyone who can reach this machine could score. "
            "Set PRM_API_KEY, or allow that with serve.public=true."
        )
    return host


def free_port(host: str = "127.0.0.1", port: int = 0) -> int:
    """That port, or any for 0. For a minute, the system gives it only to a server that asks for it by number.

    Ray opens dozens of ports before Serve listens, and could otherwise be handed this one.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as probe, socket.socket(family) as caller:
        for end in (probe, caller):
            end.settimeout(1)
        with suppress(OSError):  # a firewall may object
            caller.connect(probe.getsockname())
            probe.accept()[0].close()  # the end that closes first lingers, and holds the port
        return int(probe.getsockname()[1])


def _on_this_machine(config: ServeConfig, host: str) -> ServeConfig:
    try:
        changes: dict[str, object] = {"port": free_port(host, config.port)}
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {config.port}: {error.strerror}. Choose another serve.port or "
            "serve.host."
        ) from None
    if not config.threads and (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        changes["threads"] = max(1, int(asked) // (config.max_replicas + config.has_local_policy))
    if _visible_gpu(config.device):
        changes["device"] = "cuda"
    return config.model_copy(update=changes)


def _visible_gpu(device: str | None) -> str | None:
    """`cuda:1` as CUDA_VISIBLE_DEVICES names it."""
    if not (numbered := re.fullmatch(r"cuda:(\d+)", device or "")):
        return None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return numbered[1]
    if int(numbered[1]) >= len(gpus := [gpu for gpu in visible.split(",") if gpu]):
        raise InputError(f"There is no {device}: CUDA_VISIBLE_DEVICES is {visible!r}.")
    return gpus[int(numbered[1])]
