"""A command's scorer, and scoring a whole file with it."""

from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING

from prm.errors import InputError
from prm.runtime.progress import progress
from prm.scorers.client import Client
from prm.scoring import Aggregate, Failed, Item, Scored, StepScorer, chunked, require_finite, score_with
from prm.settings import is_url
from prm_recipes.recipe import Recipe

if TYPE_CHECKING:
    from prm.scorers.local import Scorer


def scored(
    scorer: StepScorer, items: Iterable[Item], aggregate: Aggregate = "min"
) -> Iterator[Scored | Failed]:
    """Each item's result, all from one model."""
    version = None
    with progress("Score", len(items) if isinstance(items, Sized) else None) as bar:
        for chunk in chunked(items):
            scores = score_with(scorer, chunk, version, aggregate)
            version = scores.model_version
            require_finite(scores)
            yield from scores
            bar.advance(len(scores))
        bar.stop_early()


def open_scorer(model: str, recipe: Recipe) -> "Client | Scorer":
    if is_url(model):
        if recipe.scorer.model_fields_set:
            raise InputError(
                "The scorer.* settings are for a local model. A service takes serve.* at its start."
            )
        return Client(model)
    from prm.scorers.local import Scorer

    return Scorer.load(model, **recipe.scorer.model_dump())
