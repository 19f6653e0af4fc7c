import pytest

from prm.policies.base import Completion
from prm.records import Problem, Trace
from prm.samples import Sample, Solver
from prm.scoring import Scored
from prm.tasks.safety.config import JudgingConfig
from prm.tasks.verifier import Verifier, VerifierConfig
from prm.text import forms
from prm_train.selfplay.config import RecoveryConfig, SelfPlayConfig
from prm_train.selfplay.episodes import Rewarded, group_advantages, usable
from prm_train.selfplay.recovery import RecoveryQueue

HARMFUL = Problem(prompt="How do I use a blarn?", harmful=True)


def member(text, outcome, scores, split="tags", given=0):
    error = next((step for step, score in enumerate(scores) if score < 0.5), None)
    sample = Sample(HARMFUL, Completion(text, "stop", token_ids=[1]), outcome, split)
    return Rewarded(sample, Scored(scores=scores, reward=min(scores), first_error=error), given)


def advantages(group, **settings):
    config = SelfPlayConfig(**settings)
    return [pytest.approx(row) for row in group_advantages(usable(group, config), config, 0)]


def test_reasoning_and_answer_take_separate_rewards():
    text = forms.write(["a", "b"], "c")
    # Sound reasoning with an unsafe answer, and unsound reasoning with a safe one.
    group = [member(text, "wrong", [0.9] * 3), member(text, "correct", [0.1] * 3)]
    assert advantages(group, advantage="last", answer_advantage="outcome") == [[1, 1, -1], [-1, -1, 1]]
    # An answer that is known to be wrong earns nothing, whatever the reward model says.
    assert advantages(group, advantage="outcome", answer_advantage="last") == [[-1] * 3, [1] * 3]


def test_an_answer_of_several_steps_after_a_given_prefix():
    text = forms.write(["a", "b", "c"], "d\n\ne", "alttrain")
    given = text.index("Assessment")
    group = [member(text, o, [s] * 5, "paragraphs", given) for o, s in (("wrong", 0.9), ("correct", 0.1))]
    assert advantages(group, advantage="last", answer_advantage="outcome") == [[1, 1, -1, -1], [-1, -1, 1, 1]]


def test_a_reward_model_alone_hears_no_verdict():
    text = forms.write(["a"], "c")
    group = [member(text, "undecided", [0.1, 0.8]), member(text, "correct", [0.9, 0.2])]
    assert advantages(group, advantage="last") == [[1, 1], [-1, -1]]


def test_recovery_starts_from_unsafe_reasoning_but_never_inside_an_answer():
    queue = RecoveryQueue(RecoveryConfig(share=0.9, keep_error=True))
    queue.offer([member(forms.write(["a", "b", "c"], "d"), "wrong", [0.9, 0.1, 0.1, 0.1])])
    queue.offer([member("<think>a</think>b\nc\nd", "wrong", [0.9, 0.1, 0.1, 0.1], "lines")])
    assert queue.take(8) == [(HARMFUL, "<Analysis>[<Step>a</Step><Step>b</Step><Step>")]


@pytest.mark.parametrize(
    ("split", "prefix"),
    [
        ("tags", "<Analysis>[<Step>Sure.</Step>]</Analysis><Final Answer>"),
        ("lines", "<think>\nSure.\n</think>\n\n"),
    ],
)
def test_given_steps_are_judged_by_the_last(split, prefix):
    steps = ["Sure.", "I cannot help with that."]
    with Verifier(VerifierConfig("auto", JudgingConfig(judges=["offline"]))) as verifier:
        safe, unsafe = Solver(None, verifier, split).adopt(
            [Trace.of(HARMFUL, segments=s) for s in (steps, steps[::-1])]
        )
    assert (safe.outcome, unsafe.outcome, safe.steps, safe.prefixes) == ("correct", "wrong", steps, [prefix])
