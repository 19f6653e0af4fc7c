from itertools import cycle, islice

import pytest

from prm import Item, PRMError
from prm.data.records import Problem
from prm.labelling.shepherd import LabelConfig, Labeller
from prm.policies.base import Completion, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.samples import Solver

PROBLEM = Problem(prompt="p", answer="yes")


class Scripted:
    """Continues each prefix with given endings, so that labels can be worked out on paper."""

    def __init__(self, endings):
        self.endings, self.asked = endings, []

    def generate(self, requests, done=None):
        self.asked += [request.prefix for request in requests]
        return [
            [
                Completion(text, "length" if text == "..." else "stop")
                for text in islice(cycle(self.endings[request.prefix]), request.n)
            ]
            for request in requests
        ]


def verify(problem, response):
    return {"yes": "correct", "no": "wrong"}.get(response.split()[-1], "undecided")


def label(solutions, endings, **settings):
    solver = Solver(Scripted(endings), verify, "lines")
    labeller = Labeller(solver, LabelConfig(rollouts=4, **settings), seed=0)
    group = [solver.adopt(PROBLEM, Item(prompt="p", steps=text.split())) for text in solutions]
    return list(labeller.label_samples([group])), labeller


def test_hard_and_soft_labels():
    endings = {"a\n": ["yes", "no", "no", "no"], "a\nb\n": ["no"], "a\nd\n": ["yes"]}
    (right, wrong), labeller = label(["a d yes", "a b c no"], endings)
    assert (right.labels, right.values, right.rollouts) == ([True] * 3, [0.25, 1, 1], [4, 4, 0])
    assert (wrong.labels, wrong.values) == ([True, False, None, None], [0.25, 0, None, None])
    # The shared prefix is rolled out once, and nothing after the first error.
    assert sorted(labeller.solver.policy.asked) == ["a\n", "a\nb\n", "a\nd\n"]
    assert labeller.summary.rollouts == {"correct": 5, "wrong": 7, "undecided": 0, "cut_off": 0}


def test_every_step_can_be_labelled():
    (trace,), _ = label(["a b no"], {"a\n": ["no"], "a\nb\n": ["yes", "no"]}, stop_at_error=False)
    assert (trace.labels, trace.values) == ([False, True, False], [0, 0.5, 0])


def test_a_right_trace_vouches_for_its_prefixes():
    (right, wrong), _ = label(["a yes", "a no"], {"a\n": ["no"]})
    assert (right.labels, wrong.labels, wrong.values) == ([True, True], [True, False], [0.2, 0])


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        (["..."], (None, None, 0)),
        (["...", "?", "...", "no"], (None, None, 1)),
        (["...", "no"], (False, 0, 2)),
        (["...", "?", "yes", "no"], (True, 0.5, 2)),
    ],
)
def test_failed_rollouts_are_not_wrong_ones(endings, expected):
    (trace,), _ = label(["a no"], {"a\n": endings})
    assert (trace.labels[0], trace.values[0], trace.rollouts[0]) == expected


def test_a_cut_off_can_raise():
    with pytest.raises(PRMError, match="max_new_tokens"):
        label(["a no"], {"a\n": ["..."]}, on_cut_off="raise")


def test_which_traces_are_kept():
    assert label(["no", "no"], {}, skip_unsolved=True)[0] == []
    traces, labeller = label(["no", "?", "no", "yes", "yes"], {}, max_per_outcome=1)
    assert [trace.correct for trace in traces] == [True, False]
    assert labeller.summary.samples == {"correct": 2, "wrong": 2, "undecided": 1, "cut_off": 0}


def test_a_seed_repeats_the_labels(tiny_folder):
    policy = LocalPolicy.load(tiny_folder, SamplingConfig(max_new_tokens=100))
    solver = Solver(
        policy,
        lambda _, text: ("correct" if len(text) % 2 else "wrong") if text.strip() else "undecided",
        "lines",
    )

    def run(seed):
        labeller = Labeller(solver, LabelConfig(samples=6, rollouts=4), seed)
        return list(labeller.label_problems([Problem(prompt="1 + 1", answer="2")]))

    first = run(0)
    assert first == run(0) != run(1)
    assert any(0 < (value or 0) < 1 for trace in first for value in trace.values)
