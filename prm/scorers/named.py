"""A scorer by its name: a service's URL, a folder, a Hub name, or `critic:` and a chat model's name."""

import gc
import os
import sys
from pathlib import Path
from typing import TypeGuard, cast

from prm.errors import InputError
from prm.model.config import ImportConfig
from prm.model.detection import find_prm
from prm.model.folders import find_checkpoint, read_spec
from prm.scorers.base import ScorerConfig, StepScorer
from prm.scorers.client import Client
from prm.scorers.critic.chat_model import RemoteModel
from prm.scorers.critic.scorer import Critic
from prm.scoring import ModelInfo
from prm.settings import CRITIC_PREFIX, as_name, chat_model, is_critic, is_url

# A name, or a scorer that is loaded already.
Model = str | os.PathLike[str] | StepScorer


def is_name(model: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(model, str | os.PathLike)


def is_remote_critic(model: object) -> bool:
    return is_critic(model) and is_url(model)


def stays_same(model: Model, info: ModelInfo) -> bool:
    """Whether its version tells its scores. An object can change unseen, as can a chat API, served or not."""
    return is_name(model) and info.precision != RemoteModel.precision


def open_scorer(model: Model, config: ScorerConfig) -> StepScorer:
    if not is_name(model):
        return cast(StepScorer, model)
    if is_critic(model):
        return Critic(model, config)
    if is_url(model):
        if config.model_fields_set - {"device", "critic"}:
            raise InputError(
                "The scorer.* settings are for a local model, but this model is a service's URL. Leave "
                "them out, and give them to `prm serve` as serve.* settings."
            )
        return Client(str(model))
    from prm.scorers.local import Scorer

    return Scorer.load(model, **{name: getattr(config, name) for name in ScorerConfig.model_fields})


def scorer_folder(model: Model) -> Path | None:
    """Where its records are, if it has any here. No weights are fetched."""
    if is_name(model):
        name = chat_model(str(model)) if is_critic(model) else as_name(model)
        return None if is_url(model) else find_checkpoint(name, weights=False)
    return getattr(model, "folder", None)


def pinned(model: str | Path, config: ScorerConfig, revision: str | None = None) -> str | Path:
    """A name of weights that stay the same, fetched if need be. What is no PRM or critic is refused."""
    if not is_critic(model):
        return find_prm(model, config, revision)
    if is_url(model):
        Critic(model, config).close()
        return model
    return f"{CRITIC_PREFIX}{find_checkpoint(chat_model(str(model)), revision=revision)}"


def open_successor(folder: Path, config: ScorerConfig) -> StepScorer:
    """One that replaces a service's first. If we trained it, it records its own family."""
    return open_scorer(
        folder, config.but(**dict.fromkeys(ImportConfig.model_fields)) if read_spec(folder) else config
    )


def release_memory() -> None:
    """After a scorer has been dropped."""
    gc.collect()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
