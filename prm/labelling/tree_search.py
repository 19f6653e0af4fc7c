"""OmegaPRM's tree search (Luo et al., 2024): wrong rollouts become new traces, and are bisected in turn."""

import math
from collections import Counter
from collections.abc import Generator, Sequence

from prm.labelling.config import LabelConfig
from prm.labelling.evidence import Evidence
from prm.labelling.strategies import FAILED, Labelling, Wanted, bisect, topped_up, up_to_first_error
from prm.samples import Sample

# Only a prefix with this value is branched from. One that seldom succeeds may hold an error and be lucky,
# and every trace that grew from it would have that error labelled right.
TRUSTED = 0.5


def priority(value: float, tokens: int, visits: int, all_visits: int) -> float:
    """A short failure from a promising prefix that has seldom been searched comes first."""
    return 0.5 ** (1 - value) * 0.9 ** (tokens / 500) + 0.125 * math.sqrt(all_visits) / (1 + visits)


def tree_search(samples: Sequence[Sample], evidence: Evidence, config: LabelConfig) -> Labelling:
    """Gives the samples, then each searched rollout, and beside it a right one from the same prefix."""
    pool = yield from _search(samples, evidence, config)
    kept, texts = list(samples), {sample.completion.text for sample in samples}
    visits: Counter[str] = Counter()
    while visits.total() < config.searches and (
        pool := [p for p in pool if p[1].completion.text not in texts]
    ):
        state, trace = max(
            pool,
            key=lambda p: priority(
                evidence[p[0]].value or 0, p[1].completion.tokens, visits[p[0]], visits.total()
            ),
        )
        visits[state] += 1
        right = [one for one in evidence[state].rollouts if one.correct and one.completion.text not in texts]
        kept += (new := [trace, *right[:1]])
        texts.update(one.completion.text for one in new)
        pool += yield from _search([trace], evidence, config)
    traces = [up_to_first_error(sample, evidence) for sample in kept]
    for marks in traces:
        for step, prefix in enumerate(marks.sample.prefixes):
            if evidence[prefix].tried < config.rollouts:
                marks.values[step] = None  # a probe that stops at its first success is biased
    return traces


def _search(
    traces: Sequence[Sample], evidence: Evidence, config: LabelConfig
) -> Generator[Wanted, None, list[tuple[str, Sample]]]:
    """Finds the first errors, and rolls out from just before them. Returns the rollouts worth a search.

    All N rollouts at every probe would give more wrong steps the luck of one success.
    """
    yield from bisect(traces, evidence, config)
    last_sound = ((one, evidence.last_vouched(one)) for one in traces if not one.correct)
    prefixes = dict.fromkeys(one.prefixes[step] for one, step in last_sound if step >= 0)
    yield topped_up(prefixes, evidence, config.rollouts)
    return [
        (prefix, rollout)
        for prefix in prefixes
        if evidence[prefix].right >= TRUSTED * evidence[prefix].tried
        for rollout in evidence[prefix].rollouts
        if rollout.outcome in FAILED
    ]
