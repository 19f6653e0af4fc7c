"""OmegaPRM's tree search (Luo et al., 2024): wrong rollouts become new traces, and are bisected in turn."""

import math
from collections import Counter
from collections.abc import Sequence

from prm.labelling.config import LabelConfig
from prm.labelling.evidence import Evidence
from prm.labelling.strategies import FAILED, Labelling, topped_up, up_to_first_error
from prm.samples import Sample


def priority(value: float, tokens: int, visits: int, all_visits: int) -> float:
    """A short failure from a promising prefix that has seldom been searched comes first."""
    return 0.5 ** (1 - value) * 0.9 ** (tokens / 500) + 0.125 * math.sqrt(all_visits) / (1 + visits)


def tree_search(samples: Sequence[Sample], evidence: Evidence, config: LabelConfig) -> Labelling:
    """Gives the right samples, each searched trace, and beside it a right rollout from the same prefix."""
    kept = {sample.completion.text: sample for sample in samples if sample.correct}
    pool = [("", sample) for sample in samples if not sample.correct]
    visits: Counter[str] = Counter()
    while visits.total() < config.searches and (
        pool := [p for p in pool if p[1].completion.text not in kept]
    ):
        state, trace = max(
            pool,
            key=lambda p: priority(
                evidence[p[0]].value or 0, p[1].completion.tokens, visits[p[0]], visits.total()
            ),
        )
        visits[state] += 1
        kept[trace.completion.text] = trace
        for rollout in evidence[state].rollouts:
            if state and rollout.correct and rollout.completion.text not in kept:
                kept[rollout.completion.text] = rollout
                break

        bad = len(trace.prefixes)
        while bad - (good := evidence.last_vouched(trace)) > 1:
            prefix = trace.prefixes[middle := (good + bad) // 2]
            yield topped_up([prefix], evidence, config.rollouts)
            if evidence[prefix].right:
                pool += [
                    (prefix, rollout) for rollout in evidence[prefix].rollouts if rollout.outcome in FAILED
                ]
            else:
                bad = middle
    return [up_to_first_error(sample, evidence) for sample in kept.values()]
