"""A scorer by its name: a service's URL, a folder or a Hub name."""

import gc
import os
import sys
from pathlib import Path
from typing import TypeGuard, cast

from prm.errors import InputError
from prm.model.detection import find_prm
from prm.model.folders import find_checkpoint, read_spec
from prm.scorers.base import ScorerConfig, StepScorer
from prm.scorers.client import Client
from prm.settings import as_name, is_url

# A name, or a scorer that is loaded already.
Model = str | os.PathLike[str] | StepScorer


def is_name(model: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(model, str | os.PathLike)


def open_scorer(model: Model, config: ScorerConfig) -> StepScorer:
    if not is_name(model):
        return cast(StepScorer, model)
    if is_url(model):
        if config.model_fields_set - {"device"}:
            raise InputError(
                "The scorer.* settings are for a local model. A service takes serve.* at its start."
            )
        return Client(str(model))
    from prm.scorers.local import Scorer

    return Scorer.load(model, **{name: getattr(config, name) for name in ScorerConfig.model_fields})


def scorer_folder(model: Model) -> Path | None:
    """Where its records are, if it has any here. No weights are fetched."""
    if is_name(model):
        return None if is_url(model) else find_checkpoint(as_name(model), weights=False)
    return getattr(model, "folder", None)


def pinned(model: str | Path, config: ScorerConfig, revision: str | None = None) -> Path:
    """Weights that stay the same, fetched if need be. What is no PRM is refused."""
    return find_prm(model, config, revision)


def open_successor(folder: Path, config: ScorerConfig) -> StepScorer:
    """One that replaces a service's first. If we trained it, it records its own family."""
    return open_scorer(folder, config.but(family=None, separator=None) if read_spec(folder) else config)


def release_memory() -> None:
    """After a scorer has been dropped."""
    gc.collect()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
