"""OmegaPRM's tree search (Luo et al., 2024): wrong rollouts become new traces, and are bisected in turn."""

import math
from collections import Counter
from collections.abc import Generator, Sequence

from prm.labelling.config import LabelConfig
from prm.labelling.evidence import Evidence
from prm.labelling.strategies import FAILED, Labelling, Wanted, topped_up, up_to_first_error
from prm.samples import Sample

# Only a prefix with this value is branched from. One that seldom succeeds may hold an error and be lucky,
# and every trace that grew from it would have that error labelled right.
TRUSTED = 0.5


def priority(value: float, tokens: int, visits: int, all_visits: int) -> float:
    """A short failure from a promising prefix that has seldom been searched comes first."""
    return 0.5 ** (1 - value) * 0.9 ** (tokens / 500) + 0.125 * math.sqrt(all_visits) / (1 + visits)


def tree_search(samples: Sequence[Sample], evidence: Evidence, config: LabelConfig) -> Labelling:
    """Gives the samples, then each searched rollout, and beside it a right one from the same prefix."""
    pool: list[tuple[str, Sample]] = []
    for sample in samples:
        if not sample.correct:
            pool += yield from _search(sample, evidence, config.rollouts)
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
        pool += yield from _search(trace, evidence, config.rollouts)
    return [up_to_first_error(sample, evidence) for sample in kept]


def _search(
    trace: Sample, evidence: Evidence, rollouts: int
) -> Generator[Wanted, None, list[tuple[str, Sample]]]:
    """Bisects for the first error. Returns the wrong rollouts worth a search, each with its prefix."""
    found, bad = [], len(trace.prefixes)
    while bad - (good := evidence.last_vouched(trace)) > 1:
        prefix = trace.prefixes[middle := (good + bad) // 2]
        yield topped_up([prefix], evidence, rollouts)
        if not (tally := evidence[prefix]).right:
            bad = middle
        elif tally.right >= TRUSTED * tally.tried:
            found += [(prefix, rollout) for rollout in tally.rollouts if rollout.outcome in FAILED]
    return found
