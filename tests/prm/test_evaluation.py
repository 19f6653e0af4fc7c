import random

import pytest

from prm import Failed, Scored
from prm.evaluation.first_error import first_error_metrics, fit_threshold
from prm.evaluation.pools import Candidate, evaluate_pools
from prm.evaluation.steps import evaluate_steps
from prm.records import Trace, labels_up_to
from prm.scoring import first_below
from prm.text.messages import problem_key

FAILED = Failed(error={"code": "too_long", "message": ""})


def scored(*scores):
    return Scored(scores=scores, reward=min(scores), first_error=first_below(scores, 0.5))


def trace(error, prompt="p", steps=("a", "bb")):
    return Trace(prompt=prompt, completions=steps, labels=labels_up_to(error, len(steps)))


def test_f1_is_the_harmonic_mean_of_two_accuracies():
    metrics = first_error_metrics([0, 2, None, 1, None, None], [0, 1, 1, 2, None, None])
    assert (metrics.flawed_accuracy, metrics.clean_accuracy, metrics.f1) == (0.25, 1, 0.4)
    assert first_error_metrics([None], [None]).f1 is None


def test_a_failure_is_a_miss_and_unknown_labels_are_counted():
    unknown = Trace(prompt="p", completions=["a"], labels=[None])
    report = evaluate_steps(
        [trace(0), trace(0), unknown, trace(None)], [scored(0, 0), FAILED, scored(1), scored(1, 1)]
    )
    assert (report.f1, report.skipped, report.unscored) == (pytest.approx(2 / 3), 1, 1)


def test_step_figures_worked_out_on_paper():
    traces = [trace(None), trace(1), trace(0)]
    report = evaluate_steps(traces, [scored(0.95, 0.75), scored(0.95, 0.65), scored(0.75, 0.0)])
    assert (report.f1, report.steps) == (0, 5)
    assert report.best_f1 == pytest.approx(2 / 3) and report.best_threshold == pytest.approx(0.7)
    assert report.auroc == pytest.approx(5.5 / 6) and report.length_auroc == pytest.approx(3.5 / 6)
    assert report.calibration_error == pytest.approx((0.1 + 0.5 + 0.65) / 5)


def test_intervals_are_over_problems_so_copies_do_not_narrow_them():
    rng = random.Random(0)
    traces = [trace(None if i % 2 else 0, str(i)) for i in range(200)]
    results = [scored(rng.random(), 1) for _ in traces]
    report = evaluate_steps(traces, results)
    low, high = report.intervals["clean_accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * 0.05, abs=0.02) and low < report.clean_accuracy < high
    assert evaluate_steps(traces * 9, results * 9).intervals["clean_accuracy"] == pytest.approx((low, high))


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
    pool = [
        Candidate(True, "5", [0.6, 0.6], -3),
        Candidate(False, "4", [0.5, 0.9], -1),
        Candidate(False, "4", [0.2, 0.2], -2),
        Candidate(False, None, None),
    ]
    report = evaluate_pools([pool])
    assert report.accuracy == {
        **dict.fromkeys(["majority", "likelihood", "best_product", "best_last", "best_mean"], 0),
        **dict.fromkeys(["vote_min", "vote_product", "vote_last", "vote_mean"], 0),
        **{"one_sample": 0.25, "best_min": 1, "oracle": 1},
    }
    assert set(report.curve[1].values()) == {0.25}
    # Of six pairs, the right answer is in three: twice tied with a wrong one.
    assert [report.curve[2][way] for way in ("oracle", "vote_min", "majority")] == [
        0.5,
        0.5,
        pytest.approx(1 / 3),
    ]


def test_the_order_of_candidates_decides_no_tie_and_a_failure_is_a_miss():
    tied = [Candidate(True, "5", [1.0]), Candidate(False, "4", [1.0])]
    report = evaluate_pools([tied, tied[::-1], [Candidate(True, "5", None)]])
    assert report.accuracy["best_min"] == pytest.approx(1 / 3)
    assert (report.problems, report.unscored, report.accuracy["oracle"]) == (3, 1, 1)


def test_a_retyped_problem_is_still_known():
    assert problem_key("Ann's  2 + 2?") == problem_key("ann\u2019s 2+2?\n") != problem_key("Ann's 2 - 2?")
