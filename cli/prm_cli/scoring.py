"""Scoring a whole file, with a progress bar."""

from collections.abc import Iterator, Sequence

from prm.errors import PRMError
from prm.progress import progress
from prm.scoring import Aggregate, Failed, Item, Scored, StepScorer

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
