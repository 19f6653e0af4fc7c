"""Process reward models: a score for every step of a model's reasoning."""

from typing import TYPE_CHECKING, Any

from prm.client import Client
from prm.errors import InputError, PRMError, ServiceError
from prm.scoring import Failed, Item, Scored, Scores

if TYPE_CHECKING:
    from prm.model.scorer import Scorer

__all__ = [
    "Client",
    "Failed",
    "InputError",
    "Item",
    "PRMError",
    "Scored",
    "Scorer",
    "Scores",
    "ServiceError",
]


def __getattr__(name: str) -> Any:
    # Scorer needs torch, which the bare install lacks.
    if name == "Scorer":
        from prm.model.scorer import Scorer

        return Scorer
    raise AttributeError(f"module 'prm' has no attribute {name!r}")
