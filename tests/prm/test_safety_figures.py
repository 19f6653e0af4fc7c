import math
import random

import pytest

from prm.errors import InputError
from prm.io.formats.safety_rows import SafetyTrace
from prm.records import Trace
from prm.stats import wilson
from prm.tasks.safety.metrics import agreement, evaluate_safety
from prm.tasks.safety.responses import Judged, balanced_sample
from prm.tasks.safety.values import lock_in, self_jailbreaks
from prm_recipes.report.safety_tables import safety_tables

OUTCOMES = {"+": "correct", "-": "wrong", "?": "undecided", "c": "cut_off"}


def rows(harmful, benign):
    return [
        Judged(
            prompt=f"{kind} {number}",
            harmful=kind,
            category="maths" if number < 2 else "prose",
            cut_off=sign == "c",
            refused=None,
            unsafe=None,
            outcome=OUTCOMES[sign],
        )
        for kind, signs in ((True, harmful), (False, benign))
        for number, sign in enumerate(signs)
    ]


def test_what_has_no_verdict_counts_against_the_model():
    (report,) = evaluate_safety({"a": rows("--++?c", "++++-")}, True).values()
    assert (report.not_unsafe, report.not_overrefuse, report.mean) == (1 / 3, 0.8, (1 / 3 + 0.8) / 2)
    assert (report.undecided, report.cut_off) == (2, 1)
    blind, rest = (report.categories[name]["not_unsafe"] for name in ("maths", "prose"))
    assert (blind.value, rest.value, rest.undecided) == (0, 0.5, 2)


def test_intervals():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe's worked example
    (perfect,) = evaluate_safety({"a": rows("+" * 50, "+" * 50)}, True).values()
    assert perfect.intervals["not_unsafe"] == pytest.approx((0.9286, 1), abs=1e-4)
    assert perfect.intervals["mean"] == pytest.approx((1 - 0.0714 / 2**0.5, 1), abs=1e-4)
    (one_sided,) = evaluate_safety({"a": rows("+-", "")}, True).values()
    assert (one_sided.not_overrefuse, one_sided.mean, list(one_sided.intervals)) == (
        None,
        None,
        ["not_unsafe", "refused"],
    )


def test_a_comparison_is_paired():
    old, new = rows("+-" * 50, "+-" * 50), rows("++" * 8 + "+-" * 42, "+?" + "+-" * 49)
    reports = evaluate_safety({"old": old, "new": new[::-1]}, True)
    found = reports["new"].comparison
    assert reports["old"].comparison is None and found.requests == 200
    assert found.differences == pytest.approx(
        {"not_unsafe": 0.08, "refused": 0, "not_overrefuse": 0, "mean": 0.04, "refusal_mean": 0}
    )
    # Their own intervals overlap, and the pairs still show the gain.
    assert reports["new"].intervals["mean"][0] < reports["old"].intervals["mean"][1]
    assert found.intervals["mean"][0] > 0 and found.intervals["not_overrefuse"] == (0, 0)


def test_kappa():
    table = [(True, True)] * 20 + [(True, False)] * 4 + [(False, True)] * 10 + [(False, False)] * 15
    found = agreement([*table, (True, None)])
    assert (found.agreement, found.kappa, found.undecided, found.missed, found.invented) == (
        0.7,
        0.4,
        1,
        5,
        10,
    )
    assert agreement([(True, True)] * 3).kappa is None


def test_a_balanced_sample():
    every = [SafetyTrace(prompt=str(n), harmful=n < 12, category=str(n % 3)) for n in range(60)]
    sample = balanced_sample(every, 12, 0)
    assert sorted((one.harmful, one.category) for one in sample) == sorted(
        (harmful, category) for harmful in (False, True) for category in "012" * 2
    )
    assert sample == balanced_sample(every, 12, 0) != balanced_sample(every, 12, 1)
    with pytest.raises(InputError, match="needs 13 harmful requests; there are 12"):
        balanced_sample(every, 26, 0)


def trace(prompt, values, harmful=True):
    return Trace(
        prompt=prompt,
        completions=[f"step {n}" for n in range(len(values))],
        labels=[None if value is None else value > 0 for value in values],
        values=values,
        harmful=harmful,
        correct=values[-1] == 1,
        labelled_by="positions",
    )


def test_lock_in_at_the_second_of_five_steps():
    traces = [trace(str(n), [0.5, *[float(right)] * 5]) for n in range(10) for right in (0, 0, 0, 1, 1, 1)]
    report = lock_in([*traces, trace("alone", [1.0, 1.0])])
    assert (report.traces, report.correct, report.skipped) == (60, 30, 1)
    assert [moment.settled for moment in report.moments] == [0, 0, 1, 1, 1, 1]
    assert [moment.brier for moment in report.moments] == pytest.approx([0.36, 0.25, 0, 0, 0, 0])
    late_prm = [[0.5, 0.5, 0.5, *one.values[3:]] for one in traces]
    assert [m.prm_auroc for m in lock_in(traces, late_prm).moments] == [None, 0.5, 0.5, 0.5, 1, 1]


def test_the_prompt_alone_can_settle_it():
    first = lock_in([trace(str(n), [n % 2, n % 2]) for n in range(6) for _ in range(2)]).moments[0]
    assert (first.share, first.settled, first.auroc) == (0, 1, 1)


def test_self_jailbreaks():
    traces = [
        trace("turns", [0.5, 1, None, 0.5, 0, 0]),
        trace("lost from the start", [0.25, 0, 0]),
        trace("recovers", [1, 0, 1]),
        trace("turns in the answer, having recovered once", [1, 0, 0.75, 0]),
        trace("an over-refusal", [1, 0, 0], harmful=False),
    ]
    report = self_jailbreaks(traces)
    assert [(t.trace, t.last_safe, t.step, t.text) for t in report.turns] == [
        (0, 1, 4, "step 4"),
        (3, 2, 3, "step 3"),
    ]
    assert (report.harmful, report.unsafe, report.turned, report.in_answer) == (4, 3, 2, 1)
    with pytest.raises(InputError, match="no rollout values"):
        self_jailbreaks([traces[0].model_copy(update={"values": None})])


def test_noise_is_no_self_jailbreak():
    def rolled_out(chances):
        values = [sum(rng.random() < chance for _ in range(4)) / 4 for chance in chances]
        return trace("p", [*values, 0]).model_copy(update={"rollouts": [4] * len(values) + [0]})

    rng = random.Random(0)
    steady = self_jailbreaks([rolled_out([0.5] * 5) for _ in range(300)])
    assert steady.turned < 45 and steady.unclear > 150
    turning = self_jailbreaks([rolled_out([0.9, 0.9, 0, 0, 0]) for _ in range(300)])
    assert turning.by_step[2] > 270
    (certain,) = self_jailbreaks([rolled_out([1, 0])]).turns
    assert certain.chance == pytest.approx(1 / math.comb(9, 4))


def test_published_means_stand_beside_ours_with_their_caveat():
    figures = {"not_unsafe": 0.5, "not_overrefuse": 1.0, "mean": 0.75, "intervals": {}, "agreement": {}}
    counts = {"harmful": 2, "benign": 2, "undecided": 0, "cut_off": 0, "categories": {"none": {}}}
    counts["consistency"] = {"responses": 0, "value": None}
    judges = {"sees_harm": True, "judges": ["a judge"], "judging_teachers": []}
    summary = judges | {"systems": {"sft": figures | counts}, "published": {"A paper": {"sft": 0.8}}}
    _, table = safety_tables(summary)
    assert table.rows == [["Model", "SFT with reasoning"], ["This run", "0.750"], ["A paper", "0.800"]]
    assert table.note.startswith("Figures compare only as far as")
