"""A line of output for each trace: its scores, or the verifier's verdict. Both stream."""

import logging
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

from prm.io.other_columns import output_row
from prm.io.rows import Data
from prm.job import JobSettings
from prm.scorers.base import scored
from prm.scorers.named import Model, open_scorer
from prm.scoring import CHUNK, Aggregate, Failed, Item, Scored
from prm.settings import is_critic
from prm.tasks import task_of
from prm.tasks.base import outcome_of
from prm.tasks.verifier import Verifier

log = logging.getLogger(__name__)


def score_rows(
    model: Model, data: Data, aggregate: Aggregate, config: JobSettings
) -> Iterator[dict[str, Any]]:
    reader, failed, total = config.reader(data), 0, 0
    rows = ((reader.origin, trace, Item.of(trace, finished)) for trace, finished in reader.to_score())
    first = list(islice(rows, CHUNK))  # a wrong file is refused before the model loads
    kept, items = tee(chain(first, rows))
    results = scored(open_scorer(model, config.scorer), (item for _, _, item in items), aggregate)
    # A PRM writes neither, so a user's columns of these names keep them.
    taken = {*Scored.model_fields, "error"} - (set() if is_critic(model) else {"critique", "votes"})
    for result, (origin, trace, _) in zip(results, kept, strict=True):
        failed, total = failed + isinstance(result, Failed), total + 1
        yield output_row(origin, result.model_dump(), trace, taken)
    if failed:
        log.warning("%d of %d traces could not be scored; their lines hold an `error`.", failed, total)


def grade_rows(data: Data, config: JobSettings) -> Iterator[dict[str, Any]]:
    reader = config.reader(data)
    rows = reader.located(reader.answered(prompts=False))
    with Verifier(config.verification) as verifier:
        for first in rows:
            # A judge is far quicker in batches.
            batch = [first, *islice(rows, CHUNK if task_of(first[1]).long_answer else 0)]
            for (origin, trace), verdict in zip(
                batch, verifier.grade_traces([one for _, one in batch]), strict=True
            ):
                partial = {} if isinstance(verdict, str) else {"credit": verdict}
                yield output_row(origin, {"verdict": outcome_of(verdict)} | partial, trace, ["credit"])
