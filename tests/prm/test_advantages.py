import random

import pytest

from prm.rl.advantages import ADVANTAGES, Group, blend, minimum, outcome, rft, step, to_go

FROM_STEPS = [name for name, advantage in ADVANTAGES.items() if advantage.reads == "steps"]


def flat(rows):
    return [value for row in rows for value in row]


def groups(count=200):
    rng = random.Random(0)
    for _ in range(count):
        scores = [[rng.random() for _ in range(rng.randint(1, 6))] for _ in range(rng.randint(2, 6))]
        yield rng, scores, [rng.random() < 0.5 for _ in scores]


def test_the_verifier_alone():
    group = Group([[0.1, 0.2], [0.9]], [True, False])
    assert (outcome(group), rft(group)) == ([[1, 1], [-1]], [[1, 1], [0]])


def test_step_and_to_go():
    # The traces are worth 0.8 and 0, so each has a credit of 0.8 - 0.4 to share among its sound steps.
    group = Group([[0.8, 0.9], [0.8, 0, 0.9]])
    assert step(group) == [pytest.approx(row) for row in ([0.4, 0.4], [0.4, -1.2, 0])]
    assert to_go(group) == [pytest.approx(row) for row in ([0.8, 0.8], [-0.8, -0.8, 0])]


def test_going_on_earns_no_more_than_stopping():
    short, long, _ = to_go(Group([[0.9] * 2, [0.9] * 6, [0.9, 0.1]]))
    assert long == pytest.approx(short * 3)


def test_an_error_that_the_prm_missed_falls_on_the_step_that_it_doubted():
    _, wrong = step(Group([[0.9] * 4, [0.9, 0.6, 0.9, 0.9]], [True, False]))
    assert min(wrong) == wrong[1] < -1 and -0.2 < wrong[3] < 0


def test_blend():
    scores, correct = [[1, 1], [1], [0]], [True, True, False]
    assert blend(Group(scores, correct, 0)) == outcome(Group(scores, correct))
    # 0.1 + 0.9 * (0.9 + 0.81) / 2, then 0.1 + 0.9 * 0.9, then 0: a mean of 0.59317 and a spread of 0.41976.
    assert flat(blend(Group(scores, correct, 1))) == pytest.approx(
        [0.6583, 0.6583, 0.7548, -1.4131], abs=1e-3
    )
    assert flat(blend(Group([[1], [0.5]]))) == pytest.approx([1, -1])


def test_min():
    # The first trace's second step has the weight 1 / (1 + e^2) = 0.1192.
    rows = [[-0.1, -0.01192], [1.1], [-1]]
    assert minimum(Group([[0.5, 0.6], [0.9], [0.2]])) == [pytest.approx(row, abs=1e-4) for row in rows]


@pytest.mark.parametrize("name", FROM_STEPS)
def test_more_steps_earn_nothing(name):
    """Even from a PRM that scores them well."""
    compute, earned = ADVANTAGES[name].compute, sum if name == "step" else lambda row: row[0]
    for rng, scores, _ in groups():
        padded = [*scores[0], *[rng.choice([scores[0][-1], 1.0])] * rng.choice([1, 3, 300])]
        rows = compute(Group([*scores, padded]))
        assert max(map(abs, flat(rows))) < 3
        assert earned(rows[-1]) <= earned(rows[0]) + 1e-9


@pytest.mark.parametrize("name", [*FROM_STEPS, "last"])
def test_a_wrong_final_answer_is_never_credited(name):
    for _, scores, correct in groups():
        rows = ADVANTAGES[name].compute(Group(scores, correct, 0.5))
        assert all(row[-1] <= 1e-9 for row, right in zip(rows, correct, strict=True) if not right)


@pytest.mark.parametrize("name", FROM_STEPS)
def test_near_equal_scores_give_next_to_nothing(name):
    for scores in ([[0.3, 0.3]] * 8, [[0.99], [0.9901]], [[0.0]] * 2):
        assert max(map(abs, flat(ADVANTAGES[name].compute(Group(scores))))) < 0.01
