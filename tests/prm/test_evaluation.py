import random

import pytest

from prm import Failed, Scored
from prm.data.records import Problem
from prm.evaluation.best_of_n import best_of_n
from prm.evaluation.first_error import compare, first_error_metrics, fit_threshold
from prm.policies.base import Completion
from prm.policies.samples import Sample
from prm.scoring import first_below

FAILED = Failed(error={"code": "too_long", "message": ""})


def scored(reward, first_error=None):
    return Scored(scores=[reward], reward=reward, first_error=first_error)


def test_f1_is_the_harmonic_mean_of_two_accuracies():
    metrics = first_error_metrics([0, 2, None, 1, None, None], [0, 1, 1, 2, None, None])
    assert (metrics.flawed_accuracy, metrics.clean_accuracy, metrics.f1) == (0.25, 1, 0.4)
    assert first_error_metrics([None], [None]).f1 is None


def test_failures_and_unknown_labels_are_counted_apart():
    metrics = compare([scored(0, 0), FAILED, scored(1), scored(1)], [0, 0, "unknown", None])
    assert (metrics.f1, metrics.skipped) == (1, 2)


@pytest.mark.parametrize("seed", range(20))
def test_no_threshold_beats_the_fitted_one(seed):
    rng = random.Random(seed)
    scores = [[rng.randrange(11) / 10 for _ in range(3)] for _ in range(60)]
    true = [rng.choice([None, 0, 1, 2]) for _ in scores]

    def f1(threshold):
        return first_error_metrics([first_below(steps, threshold) for steps in scores], true).f1

    assert f1(fit_threshold(scores, true)) == pytest.approx(max(f1(i / 20) for i in range(21)))


def test_a_threshold_needs_both_kinds_of_trace():
    assert fit_threshold([[0.9], [0.8]], [None, None]) is None


def test_each_way_of_choosing():
    def sample(answer, outcome, logprob):
        completion = Completion(f"#### {answer}", "stop", logprobs=[logprob])
        return Sample(Problem(prompt="p", answer="5"), completion, [], outcome)

    groups = [
        [sample(4, "wrong", -1), sample(4, "wrong", -3), sample(5, "correct", -2), sample(9, "cut_off", 0)],
        [
            sample(4, "wrong", -2),
            sample(5, "correct", -1),
            sample("5.0", "correct", -3),
            sample(3, "wrong", -4),
        ],
        [sample(4, "wrong", -1)] * 4,
        [sample(5, "cut_off", -1)] * 4,
    ]
    results = [
        [scored(0.1), FAILED, scored(0.7), scored(0.9)],
        [scored(0.1), scored(0.8), scored(0.2), scored(0.3)],
        [FAILED] * 4,
        [scored(1)] * 4,
    ]
    assert best_of_n(groups, results, [group[2:3] for group in groups]).model_dump() == {
        "n": 4,
        "one_sample": 3 / 16,
        "greedy": 0.5,
        "majority": 0.25,
        "likelihood": 0.25,
        "prm": 0.5,
        "oracle": 0.5,
    }
