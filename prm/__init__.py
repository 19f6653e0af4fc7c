"""Process reward models: a score for every step of a model's reasoning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prm.errors import AuthError, InputError, PRMError, Refused, ServiceError, Unavailable, VersionGone
    from prm.scorers.client import AsyncClient, Client
    from prm.scorers.local import Scorer
    from prm.scorers.ranking import Ranking
    from prm.scoring import Failed, Failure, Item, ModelInfo, Scored, Scores, Usage

__all__ = [
    "AsyncClient",
    "AuthError",
    "Client",
    "Failed",
    "Failure",
    "InputError",
    "Item",
    "ModelInfo",
    "PRMError",
    "Ranking",
    "Refused",
    "Scored",
    "Scorer",
    "Scores",
    "ServiceError",
    "Unavailable",
    "Usage",
    "VersionGone",
]


def __getattr__(name: str) -> Any:
    # On demand, since the bare install lacks torch, and the forward pass must import without pydantic.
    if name in __all__:
        for module in ("errors", "scoring", "ranking", "client", "model.scorer"):
            try:
                if found := getattr(import_module(f"prm.{module}"), name, None):
                    return found
            except ModuleNotFoundError as error:
                advice = f"prm.{name} needs {error.name}: pip install 'stepwise-prm[model]'"
                raise ModuleNotFoundError(advice, name=error.name) from None
    raise AttributeError(f"module 'prm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
