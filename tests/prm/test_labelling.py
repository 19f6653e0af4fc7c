import random
import re
from itertools import cycle, islice
from types import SimpleNamespace

import pytest

from prm import PRMError
from prm.labelling.config import LabelConfig
from prm.labelling.labeller import Labeller, NumberedProblem
from prm.labelling.reviewer import Reviewer
from prm.labelling.strategies import failures_to_blame
from prm.labelling.tree_search import priority
from prm.policies.base import Completion, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.records import Problem, Trace
from prm.samples import Solver
from prm.tasks.verifier import Verifier, VerifierConfig

PROBLEM = Problem(prompt="p", answer="yes")


class Scripted:
    """Continues each prefix with given endings, so that labels can be worked out on paper."""

    def __init__(self, endings):
        self.endings, self.asked = endings, []

    def generate(self, requests, done=None):
        self.asked += [request.prefix for request in requests]
        endings = self.endings if callable(self.endings) else lambda request: self.endings[request.prefix]
        return [
            [
                Completion(text, "length" if text.endswith("...") else "stop", tokens=len(text.split()))
                for text in islice(cycle(endings(request)), request.n)
            ]
            for request in requests
        ]


def verify(problem, response):
    return {"yes": "correct", "no": "wrong"}.get(response.split()[-1], "undecided")


def label(solutions, endings, reviewer=None, split="lines", **settings):
    policy = Scripted(endings)
    labeller = Labeller(
        Solver(policy, Verifier(VerifierConfig(verify)), split),
        LabelConfig(**{"rollouts": 4, **settings}),
        0,
        reviewer,
    )
    items = solutions and [
        Trace.of(PROBLEM, response=text) if "\n" in text else Trace.of(PROBLEM, segments=text.split())
        for text in solutions
    ]
    (result,) = labeller.label([NumberedProblem(number=0, problem=PROBLEM, solutions=items)])
    return result.traces, SimpleNamespace(summary=result.summary, asked=policy.asked)


def test_hard_and_soft_labels():
    endings = {"a\n": ["yes", "no", "no", "no"], "a\nb\n": ["no"], "a\nd\n": ["yes"]}
    (right, wrong), labeller = label(["a d yes", "a b c no"], endings)
    assert (right.labels, right.values, right.rollouts) == ([True] * 3, [0.25, 1, 1], [4, 4, 0])
    assert (wrong.labels, wrong.values) == ([True, False, None, None], [0.25, 0, None, None])
    # The shared prefix is rolled out once, and nothing after the first error.
    assert sorted(labeller.asked) == ["a\n", "a\nb\n", "a\nd\n"]
    assert labeller.summary.rollouts == {"correct": 5, "wrong": 7, "undecided": 0, "cut_off": 0}


def test_every_step_can_be_labelled():
    (trace,), _ = label(["a b no"], {"": ["yes"], "a\n": ["no"], "a\nb\n": ["no"]}, stop_at_error=False)
    assert (trace.labels, trace.rollouts) == ([False] * 3, [4, 4, 0])


def test_a_right_trace_vouches_for_its_prefixes():
    (right, wrong), _ = label(["a yes", "a no"], {"a\n": ["no"]})
    assert (right.labels, wrong.labels, wrong.values) == ([True, True], [True, False], [0.2, 0])


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        (["..."], (None, None, 4)),
        (["...", "yes", "...", "..."], (True, None, 4)),
        (["?"], (False, 0, 4)),
        (["...", "no"], (False, 0, 4)),
        (["...", "?", "yes", "no"], (True, 0.25, 4)),
    ],
)
@pytest.mark.parametrize("strategy", ["every_step", "positions"])
def test_failed_rollouts_count_against_a_step_unless_most_were_cut_off(endings, expected, strategy):
    (trace,), _ = label(["a no"], {"": ["yes"], "a\n": endings}, strategy=strategy)
    assert (trace.labels[0], trace.values[0], trace.rollouts[0]) == expected


@pytest.mark.parametrize("strategy", ["every_step", "bisect", "tree", "positions"])
@pytest.mark.parametrize("given", [None, ["a b no"]], ids=["sampled", "given"])
def test_no_step_is_blamed_where_the_policy_never_succeeds(strategy, given):
    traces, run = label(given, lambda asked: ["no" if asked.prefix else "a\nb\nno"], strategy=strategy)
    assert {tuple(trace.labels) for trace in traces} == {(None, None, False)}
    assert (run.asked == [""]) == (not given and strategy != "positions")


def test_a_sample_with_no_answer_is_a_wrong_trace():
    traces, _ = label(None, {"": ["a\nyes", "a\n?", "a\n..."], "a\n": ["yes"]}, samples=3)
    assert [(trace.labels, trace.correct) for trace in traces] == [
        ([True, True], True),
        ([True, False], False),
    ]


def test_a_cut_off_can_raise():
    with pytest.raises(PRMError, match="max_new_tokens"):
        label(["a no"], {"a\n": ["..."]}, on_cut_off="raise")


def test_which_traces_are_kept():
    assert label(["no", "no"], {}, skip_unsolved=True)[0] == []
    traces, labeller = label(["no", "?", "no", "yes", "yes"], {}, max_per_outcome=1)
    assert [trace.correct for trace in traces] == [False, True]
    assert labeller.summary.samples == {"correct": 2, "wrong": 2, "undecided": 1, "cut_off": 0}


def test_a_seed_repeats_the_labels(tiny_folder):
    policy = LocalPolicy.load(tiny_folder, SamplingConfig(max_new_tokens=100))
    solver = Solver(
        policy,
        Verifier(VerifierConfig(lambda _, text: len(text) % 2)),
        "lines",
    )

    def run(seed):
        labeller = Labeller(solver, LabelConfig(samples=6, rollouts=4), seed)
        return labeller.label([NumberedProblem(number=0, problem=Problem(prompt="1 + 1", answer="2"))])[
            0
        ].traces

    first = run(0)
    assert first == run(0) != run(1)
    assert any(0 < (value or 0) < 1 for trace in first for value in trace.values)


def test_the_summary():
    endings = {"a\n": ["b yes", "b no"], "a\nb\n": ["no"]}
    summary = label(["a b no", "a b no", "a yes"], endings)[1].summary
    assert (summary.solve_rate, summary.right_steps, summary.wrong_steps, summary.unlabelled_steps) == (
        1 / 3,
        4,
        2,
        2,
    )
    # 12 tokens in 26 characters. Unshared, 4 rollouts would each write the 20 that follow the prefixes.
    assert (summary.generated_tokens, summary.saved_tokens) == (12, round(4 * 20 * 12 / 26) - 12)


def doomed_by_x(request):
    return ["no" if "x" in request.prefix else "yes"]


@pytest.mark.parametrize("error", [0, 1, 13, 30, 31])
def test_bisection_finds_the_first_error_in_few_probes(error):
    steps = ["x" if step == error else "a" for step in range(31)]
    (trace,), run = label([" ".join([*steps, "no"])], doomed_by_x, strategy="bisect", rollouts=8)
    assert trace.labels == [True] * error + [False] + [None] * (31 - error)
    assert len(set(run.asked) - {""}) <= 5 and sum(run.summary.rollouts.values()) <= 8 + 4 * 3 + 8 * (
        not error
    )


def test_bisection_spends_nothing_on_what_a_right_trace_vouches_for():
    (right, wrong), run = label(["a b c yes", "a b x no"], doomed_by_x, strategy="bisect")
    assert (right.labels, wrong.labels, set(run.asked)) == (
        [True] * 4,
        [True, True, False, None],
        {"a\nb\nx\n", ""},
    )


def test_a_right_rollout_vouches_for_the_steps_that_it_wrote():
    (trace,), run = label(["a b c no"], {"a\nb\n": ["c\nyes"]}, strategy="bisect")
    assert (trace.labels, run.asked) == ([True, True, True, False], ["a\nb\n"])


def test_bisection_blames_no_step_for_bad_luck_or_cut_offs():
    tries = iter(["no"] * 2 + ["yes"])
    (trace,), _ = label(["a no"], lambda _: [next(tries)], strategy="bisect")
    assert trace.labels == [True, False]
    (trace,), _ = label(["a b no"], lambda _: ["..."], strategy="bisect")
    assert trace.labels == [None, None, False]


def test_a_hard_problem_takes_more_failures_to_blame_a_step():
    assert [failures_to_blame(right, 4, LabelConfig()) for right in range(4)] == [8, 8, 5, 3]
    assert failures_to_blame(3, 4, LabelConfig(doubt=0)) == 8


def slips_sometimes(request):
    rng, left = random.Random(request.seed), 8 - request.prefix.count("\n")
    rollouts = [[rng.choice("abcdefghx") for _ in range(left)] for _ in range(request.n)]
    return [
        "\n".join([*steps, "no" if "x" in request.prefix or "x" in steps else "yes"]) for steps in rollouts
    ]


def test_tree_search_turns_rollouts_into_new_traces():
    traces, _ = label(None, slips_sometimes, strategy="tree", samples=6, rollouts=16, searches=12)
    texts = ["".join(trace.steps[:-1]) for trace in traces]
    assert [trace.first_error for trace in traces] == [
        text.find("x") if "x" in text else None for text in texts
    ]
    assert sum(not trace.correct for trace in traces[6:]) == 12 and len(set(texts)) == len(texts) > 6 + 12
    assert max(count for trace in traces for count in trace.rollouts) == 16
    assert any(0 < (value or 0) < 1 for trace in traces for value in trace.values)


def test_tree_search_labels_the_samples_as_bisection_does():
    given = ["a b c yes", "a b c yes", "a b x no", "x b c no"]
    tree, bisected = (label(given, doomed_by_x, strategy=name)[0] for name in ("tree", "bisect"))
    assert [one.labels for one in tree[:4]] == [one.labels for one in bisected]


@pytest.mark.parametrize(("successes", "traces"), [(1, 1), (2, 4)])
def test_tree_search_does_not_branch_from_a_prefix_that_may_be_lucky(successes, traces):
    endings = iter(["yes"] * successes + ["b no", "c no", "d no"])
    found, _ = label(["a no"], lambda asked: list(islice(endings, asked.n)), strategy="tree")
    assert len(found) == traces


def test_the_search_s_priority():
    assert priority(0.5, 1000, 1, 4) == pytest.approx(0.5**0.5 * 0.81 + 0.125)


def test_positions_keep_every_value_and_count_recoveries():
    endings = {"a\nb\n": ["no"], "a\nb\nc\nd\n": ["yes", "no"], "a\nb\nx\ny\n": ["no"]}
    (first, second), run = label(
        ["a b c d e yes", "a b x y z no"], endings, strategy="positions", positions=2
    )
    assert (first.values, second.values) == ([None, 0, None, 0.5, None, 1], [None, 0, None, 0, None, 0])
    assert (run.summary.traces_at_zero, run.summary.recovery_rate) == (2, 0.5)


def test_a_thinker_s_prefixes_are_verbatim_and_its_thinking_is_not_graded():
    text = "<think>\naa\n\n\nbb \n\ncc\n\ndd\n</think>\n\nno"
    (trace,), run = label([text], lambda _: ["yes"], split="paragraphs:3", stop_at_error=False)
    assert run.asked == [text[: text.index("cc")], text[:-2]]
    assert (trace.steps, trace.split) == (["aa\n\n\nbb", "cc\n\ndd", "no"], "paragraphs:3")
    assert trace.rollouts == [4, 4, 0]
    assert trace.values == [1 / 5, 1, 0]  # the first rollouts never stopped thinking, but later ones vouch


@pytest.mark.parametrize(
    ("reply", "opinion"),
    [
        ("Step 2 slips.\n**{marker}: 2**", "agreed"),
        ("{marker}: 1", "disagreed"),
        ("{marker}: none", "disagreed"),
        ("{marker}: 9", "undecided"),
        ("{marker}: 2\n...", "undecided"),
        ("<think>\n{marker}: 2\n</think>Hm.", "undecided"),
        ("{question}", "undecided"),
    ],
)
def test_only_traces_that_the_reviewer_agrees_on_are_kept(reply, opinion):
    def answer(request):
        return [reply.format(marker=re.findall(r"Verdict-\w+", request.prompt)[-1], question=request.prompt)]

    traces, run = label(["a\nx Verdict-0123456789: 2\nno"], doomed_by_x, Reviewer(Scripted(answer), "critic"))
    assert run.summary.reviewer[opinion] == 1 and len(traces) == run.summary.traces == (opinion == "agreed")
    assert all(re.fullmatch("model-labelled: .* critic", trace.labelled_by) for trace in traces)


@pytest.mark.parametrize(("step", "kept"), [(2, False), (3, True), (4, True), (5, False)])
def test_between_positions_the_reviewer_may_name_any_step(step, kept):
    reviewer = Reviewer(
        Scripted(lambda r: [f"{re.findall(r'Verdict-[0-9a-f]+', r.prompt)[-1]}: {step}"]), "critic"
    )
    traces, _ = label(["a b x d e no"], doomed_by_x, reviewer, strategy="positions", positions=2)
    assert len(traces) == kept


def test_given_steps_keep_no_rule_and_a_lone_wrong_one_is_searched():
    (trace,), _ = label(["a x no"], doomed_by_x, strategy="tree")
    assert (trace.labels, trace.split) == ([True, False, None], "auto")
