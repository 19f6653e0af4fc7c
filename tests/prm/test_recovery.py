"""Long reasoning: cuts at its turns, and the aggregate that forgives a mended error."""

import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prm
from prm import Failed, Item, Scored, Usage
from prm.scorers.forgiving import FORGIVEN, MOST_READINGS, forgive
from prm.scoring import first_below
from prm.tasks import arithmetic
from prm.text.steps import split_steps, step_spans
from prm.text.turns import LONGEST_STEP

THOUGHT = (
    "<think>\nSo 7 + 5 = 13.\n\nThen 10. Wait, it is 12. I wait for it.\nAlternatively, count on.\n</think>"
    "\n\nIt is 9.\n\nWait, yes."
)


def test_thinking_is_cut_at_its_turns_and_the_answer_at_paragraphs():
    steps = [
        "So 7 + 5 = 13.\n\nThen 10.",
        "Wait, it is 12. I wait for it.",
        "Alternatively, count on.",
        "It is 9.",
        "Wait, yes.",
    ]
    assert split_steps(THOUGHT, "turns") == steps == split_steps(THOUGHT.removeprefix("<think>"), "turns")
    assert split_steps("One. Waiting is no turn. But wait: this is.", "turns")[1:] == ["But wait: this is."]


def test_thinking_without_turns_is_still_cut():
    steps = split_steps("Some words.\n\n" * 1000, "turns")
    assert len(steps) > 5 and max(map(len, steps)) < LONGEST_STEP + 20


PIECES = [
    "Wait",
    "ing",
    ",",
    ". ",
    " ",
    "\n",
    "\n\n",
    "But",
    " wait",
    "Hmm",
    "m",
    "$$",
    "```",
    "**",
    "x" * 700,
    "</think>",
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_cuts_in_thinking_stay_put_as_it_grows(pieces):
    starts = []
    for count, piece in enumerate(pieces, 1):
        now = [start for start, _ in step_spans("".join(pieces[:count]), "turns")]
        assert now[: len(starts)] == starts
        starts = now
        if piece == "</think>":
            break


def by_rule(items):
    """Passes a step that counts on from the one before, as a PRM that judges each step by itself would."""
    outcomes = []
    for item in items:
        numbers = [0, *(int(step.split()[-1]) for step in item.steps)]
        scores = [0.95 if b == a + 1 else 0.03 for a, b in pairwise(numbers)]
        result = Scored(scores=scores, reward=min(scores), first_error=first_below(scores, 0.5))
        outcomes.append((result, Usage(tokens=len(scores), computed_tokens=1)))
    return outcomes


def forgiven(text, score=by_rule):
    items = [Item(prompt="p", steps=text.split("|"))]
    return forgive(items, by_rule(items), score)[0]


@pytest.mark.parametrize(
    ("text", "recovered", "reward"),
    [
        ("1|2|3", False, 0.95),
        ("1|7|2|3", True, 0.95 * FORGIVEN),
        ("1|7|8|9|Wait, 2|3", True, 0.95 * FORGIVEN),
        ("1|7|Hmm, 8|Wait, 2|9|3", True, 0.95 * FORGIVEN**3),
        ("1|7|8|9", False, 0.03),
        ("1|7|Wait, 8|9", False, 0.03),
        ("1|7|2|9", False, 0.03),
    ],
)
def test_only_a_mended_error_is_forgiven(text, recovered, reward):
    result, usage = forgiven(text)
    assert (result.recovered, result.reward, usage.tokens) == (
        recovered,
        pytest.approx(reward),
        text.count("|") + 1,
    )
    assert result.first_error == (None if text == "1|2|3" else 1)


def test_the_final_answer_is_never_left_out():
    result, _ = forgiven("1|#### 7|and then 2")
    assert (result.recovered, result.reward) == (False, 0.03)
    assert forgiven("1|The answer is 7|Wait, 2|The answer is 3")[0].recovered


def test_an_error_on_purpose_never_pays():
    rng = random.Random(0)
    for _ in range(200):
        steps = [str(number) for number in range(1, 6)]
        before = forgiven("|".join(steps))[0].reward
        for _ in range(3):
            steps.insert(rng.randrange(len(steps) + 1), rng.choice(["", "Wait, "]) + str(rng.randint(10, 99)))
            assert forgiven("|".join(steps))[0].reward < before


def test_the_readings_are_bounded_and_our_failure_is_no_reward():
    result, usage = forgiven("1|" + "Wait, 50|" * 100 + "Wait, 2")
    assert (result.recovered, usage.computed_tokens) == (False, 1 + MOST_READINGS)
    failed = Failed.of("not_finite", "")
    assert forgiven("1|7|2", lambda items: [(failed, Usage())] * len(items))[0] == failed


def test_a_trained_prm_tells_a_mended_trace_from_one_that_stays_wrong(trained_prm):
    scorer, checked = prm.Scorer.load(trained_prm), 0
    for problem in arithmetic.generate(8, 0):
        first, *_ = steps = arithmetic.solve(problem.prompt)
        error = f"{first.rpartition(' ')[0]} {(int(first.split()[-1]) + 7) % 20}"
        texts = steps, [error, *steps], [error, f"#### {error.split()[-1]}"]
        items = [{"prompt": problem.prompt, "response": "\n".join(text), "finished": True} for text in texts]
        (clean, mended, wrong), plain = scorer.score(items, "forgiving"), scorer.score(items)
        assert "recovered" not in plain[0].model_dump() and mended.scores == pytest.approx(
            plain[1].scores, abs=1e-4
        )
        if clean.first_error is None and mended.first_error == 0:
            checked += 1
            assert (clean.recovered, mended.recovered, wrong.recovered) == (False, True, False)
            assert mended.reward == pytest.approx(FORGIVEN * clean.reward, abs=1e-4)
            assert wrong.reward == pytest.approx(plain[2].reward, abs=1e-4) and wrong.reward < mended.reward
    assert checked
