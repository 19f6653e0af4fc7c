"""Choosing one of N samples by the PRM, beside the ways that need no PRM."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from pydantic import BaseModel

from prm.policies.samples import Sample, accuracy
from prm.scoring import Failed, Scored
from prm.verifiers.answers import final_answer


class BestOfN(BaseModel):
    """The share of problems solved by each way of choosing."""

    n: int
    one_sample: float
    greedy: float
    majority: float
    likelihood: float
    prm: float
    oracle: float


def best_of_n(
    groups: Sequence[Sequence[Sample]],
    results: Sequence[Sequence[Scored | Failed]],
    greedy: Sequence[Sequence[Sample]],
) -> BestOfN:
    """Every method chooses among the samples that finished with an answer. Ties go to the earliest."""

    def solved(merit: Callable[[Sequence[Sample], Sample, Scored | Failed], float | None]) -> float:
        hits = []
        for group, scored in zip(groups, results, strict=True):
            merits = [(merit(group, s, r), s) for s, r in zip(group, scored, strict=True) if s.decided]
            ranked = [(value, sample) for value, sample in merits if value is not None]
            hits.append(bool(ranked) and max(ranked, key=lambda pair: pair[0])[1].correct)
        return fmean(hits)

    return BestOfN(
        n=len(groups[0]),
        one_sample=accuracy(groups),
        greedy=accuracy(greedy),
        majority=solved(lambda group, sample, _: Counter(map(_vote, group))[_vote(sample)]),
        likelihood=solved(lambda _, sample, __: _logprob(sample)),
        prm=solved(lambda _, __, result: result.reward if isinstance(result, Scored) else None),
        oracle=solved(lambda _, sample, __: sample.correct),
    )


def _vote(sample: Sample) -> object:
    # Right answers are equal however they are spelled; wrong ones are compared as text.
    return sample.correct or (sample.outcome, final_answer(sample.completion.text))


def _logprob(sample: Sample) -> float | None:
    return None if sample.completion.logprobs is None else sum(sample.completion.logprobs)
