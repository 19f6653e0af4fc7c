"""The score under which a checkpoint calls a step wrong."""

import logging
from collections.abc import Sequence
from pathlib import Path

from prm.data.files import write_json
from prm.data.readers import Reader
from prm.data.records import Problem, Solution, Trace
from prm.errors import InputError
from prm.evaluation.first_error import (
    FirstErrorMetrics,
    first_error_metrics,
    fit_threshold,
    passing_threshold,
)
from prm.model.folders import SPEC_FILE
from prm.model.scorer import Scorer
from prm.scoring import Item, Scored, first_below

log = logging.getLogger(__name__)

FEWEST_EXAMPLES = 10


def right_solutions(source: str) -> list[Item]:
    """Those of a file that are not marked wrong."""
    items = [item for record in Reader(source).records() if (item := _unless_wrong(record))]
    if len(items) < FEWEST_EXAMPLES:
        raise InputError(
            f"train.carry_to needs {FEWEST_EXAMPLES} right solutions; {source} has {len(items)}."
        )
    return items


def _unless_wrong(record: Trace | Solution | Problem) -> Item | None:
    if isinstance(record, Problem):
        return Item(prompt=record.prompt, response=record.solution) if record.solution else None
    wrong = record.correct is False or (isinstance(record, Trace) and False in record.labels)
    return None if wrong else Item.of(record)


def set_threshold(
    folder: Path, traces: Sequence[Trace], examples: Sequence[Item] = ()
) -> tuple[float, FirstErrorMetrics | None]:
    """The best one for `traces`; then moved, so that `examples` pass as often as its clean traces do."""
    scorer = Scorer.load(folder, cache_mb=0)
    scores, true = [], []
    for result, trace in zip(scorer.score([Item.of(trace) for trace in traces]), traces, strict=True):
        if isinstance(result, Scored) and (truth := trace.first_error) != "unknown":
            scores.append(result.scores)
            true.append(truth)
    threshold = fit_threshold(scores, true)
    if threshold is None:
        log.warning("The validation traces cannot set a threshold, so it stays %g.", scorer.spec.threshold)
        return scorer.spec.threshold, None
    metrics = first_error_metrics([first_below(steps, threshold) for steps in scores], true)
    right = [result.scores for result in scorer.score(examples) if isinstance(result, Scored)]
    if len(right) < len(examples):
        log.warning("%d solutions of train.carry_to could not be scored.", len(examples) - len(right))
    if right and metrics.clean_accuracy:
        threshold = passing_threshold(right, metrics.clean_accuracy)
    write_json(folder / SPEC_FILE, {**scorer.spec.model_dump(), "threshold": threshold})
    return threshold, metrics
