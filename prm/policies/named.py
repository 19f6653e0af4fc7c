"""A policy by its name: a server's URL, a folder or a Hub name."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from prm.policies.base import Policy, SamplingConfig
from prm.policies.samples import Solver
from prm.policies.server import ServerPolicy
from prm.verifiers.named import open_verifier


def is_url(name: str | Path) -> bool:
    return "://" in str(name)


@contextmanager
def open_policy(name: str | Path, config: SamplingConfig, chat: bool = False) -> Iterator[Policy]:
    if is_url(name):
        with closing(ServerPolicy(str(name), config, chat)) as policy:
            yield policy
    else:
        from prm.policies.local import LocalPolicy  # a server needs no torch here

        yield LocalPolicy.load(name, config)


@contextmanager
def open_solver(policy: str | Path, config: SamplingConfig, verifier: str) -> Iterator[Solver]:
    with open_verifier(verifier) as verify, open_policy(policy, config) as opened:
        yield Solver(opened, verify, config.split)


def policy_identity(name: str | Path, config: SamplingConfig, chat: bool = False) -> str:
    """The same for the same model, wherever it now is. No weights are loaded."""
    if is_url(name):
        with closing(ServerPolicy(str(name), config, chat)) as policy:
            return policy.model if chat else policy.identity
    from prm.model.folders import check_model_name, content_hash, is_local

    check_model_name(name)
    return content_hash(Path(name)) if is_local(name) else str(name)
