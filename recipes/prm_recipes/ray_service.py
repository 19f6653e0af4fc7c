"""The Ray service that self-play starts for itself, when it runs from a recipe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from prm.policies.base import SamplingConfig
from prm.runtime.progress import progress
from prm.scorers.client import Client
from prm_serve.background import background_service
from prm_serve.config import ServeConfig
from prm_train.selfplay.setup import Service


@contextmanager
def served(checkpoint: Path, config: ServeConfig, out: Path, gpus: str) -> Iterator[Service]:
    # Nobody else needs to find this service, so by default it does not compete for a known port.
    port = config.port if "port" in config.model_fields_set else 0
    config = config.but(models_dir=out, port=port, drain_seconds=0, split=None)
    config = config.but(policy=None, sampling=SamplingConfig(), keys={})  # those are for `prm serve`
    with ExitStack() as stack:
        with progress("Serve", 1) as bar:
            service = stack.enter_context(background_service(checkpoint, config, gpus))
            bar.advance(note=service.url)
        # Few retries, so that the run soon sees it if the service has died.
        yield Service(partial(Client, service.url, admin_key=service.admin_key, retries=1), out, service.pid)
