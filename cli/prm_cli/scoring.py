"""A command's scorer, and scoring a whole file with it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from prm.client import Client
from prm.errors import InputError, PRMError
from prm.progress import progress
from prm.scoring import Aggregate, Failed, Item, Scored, StepScorer
from prm.settings import is_url
from prm_cli.recipe import Recipe

if TYPE_CHECKING:
    from prm.model.scorer import Scorer

SCORE_CHUNK = 256


def scored(
    scorer: StepScorer, items: Sequence[Item], aggregate: Aggregate = "min"
) -> Iterator[Scored | Failed]:
    """Each item's result, all from one model."""
    versions = set()
    with progress("Score", len(items)) as bar:
        for start in range(0, len(items), SCORE_CHUNK):
            scores = scorer.score(items[start : start + SCORE_CHUNK], aggregate)
            versions.add(scores.model_version)
            if len(versions) > 1:
                raise PRMError(
                    f"The service changed its model after {start} traces; the rest are not scored."
                )
            yield from scores
            bar.advance(len(scores))


def open_scorer(model: str, recipe: Recipe) -> "Client | Scorer":
    if is_url(model):
        if recipe.scorer.model_fields_set:
            raise InputError(
                "The scorer.* settings are for a local model. A service takes serve.* at its start."
            )
        return Client(model)
    from prm.model.scorer import Scorer

    return Scorer.load(model, **recipe.scorer.model_dump())
