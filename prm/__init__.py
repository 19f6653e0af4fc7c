"""Process reward models: a score for every step of a model's reasoning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prm.client import AsyncClient, Client
    from prm.errors import AuthError, InputError, PRMError, Refused, ServiceError, Unavailable, VersionGone
    from prm.model.scorer import Scorer
    from prm.ranking import Ranking
    from prm.scoring import Failed, Item, Scored, Scores

__all__ = [
    "AsyncClient",
    "AuthError",
    "Client",
    "Failed",
    "InputError",
    "Item",
    "PRMError",
    "Ranking",
    "Refused",
    "Scored",
    "Scorer",
    "Scores",
    "ServiceError",
    "Unavailable",
    "VersionGone",
]


def __getattr__(name: str) -> Any:
    # On demand, since the bare install lacks torch, and the forward pass must import without pydantic.
    if name in __all__:
        for module in ("errors", "scoring", "ranking", "client", "model.scorer"):
            if found := getattr(import_module(f"prm.{module}"), name, None):
                return found
    raise AttributeError(f"module 'prm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
