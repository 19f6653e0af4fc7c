"""A policy by its name: a server's URL, a folder or a Hub name."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from prm.model.folders import model_identity
from prm.policies.base import Policy, SamplingConfig
from prm.policies.server import ServerPolicy
from prm.settings import is_url


@contextmanager
def open_policy(
    name: str | Path, config: SamplingConfig, chat: bool = False, verbatim: bool = False
) -> Iterator[Policy]:
    """With `verbatim`, a prompt holds its turn marks already, and gets only a newline after it."""
    if is_url(name):
        bare = config.but(server=config.server.but(tokenizer="none"))
        with closing(ServerPolicy(str(name), bare if verbatim else config, chat and not verbatim)) as policy:
            yield policy
    else:
        from prm.policies.local import LocalPolicy  # a server needs no torch here

        yield LocalPolicy.load(name, config, verbatim)


def policy_identity(name: str | Path, config: SamplingConfig, chat: bool = False) -> str:
    """The same for the same model, wherever it now is. No weights are loaded."""
    if is_url(name):
        with closing(ServerPolicy(str(name), config, chat)) as policy:
            return policy.model if chat else policy.identity
    return model_identity(name)


def policy_name(name: str | Path, config: SamplingConfig) -> str:
    """What to call the model in a label or a table."""
    return policy_identity(name, config, chat=True) if is_url(name) else Path(name).resolve().name
