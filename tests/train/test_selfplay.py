import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from prm import Scorer
from prm.data.records import Problem, Solution, Trace
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.samples import Sample, Solver
from prm.policies.tokens import PolicyCodec
from prm.rl import advantages
from prm.scoring import Scored, Scores, Usage
from prm_train.config import EngineConfig
from prm_train.engine import Engine
from prm_train.objectives.dpo import dpo_loss
from prm_train.objectives.policy_gradient import Episode, PolicyGradientObjective, clipped_loss, kl_estimate
from prm_train.policy import TrainedPolicy
from prm_train.selfplay.config import MonitorConfig, RecoveryConfig, SelfPlayConfig
from prm_train.selfplay.episodes import (
    Rewarded,
    best_and_worst,
    episode,
    group_advantages,
    pull_rewards,
    usable,
)
from prm_train.selfplay.monitor import alarms, repetition, signs
from prm_train.selfplay.recovery import RecoveryQueue
from prm_train.selfplay.retraining import compare, dispute

PROBLEM = Problem(prompt="1 + 1", answer="2")


def flat(rows):
    return [value for row in rows for value in row]


def scored(*scores):
    first = next((step for step, score in enumerate(scores) if score < 0.5), None)
    return Scored(scores=list(scores), reward=min(scores), first_error=first)


def rewarded(text, outcome, *scores, problem=PROBLEM):
    return Rewarded(Sample(problem, Completion(text, "stop"), outcome), scored(*scores))


def test_outcome():
    assert advantages.outcome([[0.1, 0.2], [0.9]], [True, False]) == [[1, 1], [-1]]


def test_to_go():
    # The mean is 0.5 and the spread 0.4, so the steps normalise to 1, 1, -1, -1.
    assert flat(advantages.to_go([[0.9, 0.9, 0.1], [0.1]])) == pytest.approx([1, 0, -1, -1])
    assert flat(advantages.step([[0.9, 0.9, 0.1], [0.1]])) == pytest.approx([1, 1, -1, -1])


def test_blend():
    rewards, correct = [[1, 1], [1], [0]], [True, False, False]
    assert advantages.blend(rewards, correct, 0) == advantages.outcome(rewards, correct)
    # 0.1 + 0.9 * (0.9 + 0.81) / 2, then 0.9 * 0.9, then 0: a mean of 0.55983 and a spread of 0.39661.
    assert flat(advantages.blend(rewards, correct, 1)) == pytest.approx(
        [0.7808, 0.7808, 0.6308, -1.4116], abs=1e-3
    )


def test_blend_without_verdicts():
    # 0.9 and 0.45, whatever the progress.
    assert flat(advantages.blend([[1], [0.5]], None, 0)) == pytest.approx([1, -1])


def test_min():
    # Signed, the first is 0, 0.2. Its second weight is 1 / (1 + e^2) = 0.1192, so it returns 0.02384.
    # The others return 0.8 and -0.6.
    assert advantages.minimum([[0.5, 0.6], [0.9], [0.2]]) == [
        pytest.approx(row, abs=1e-4) for row in ([-0.07616, -0.00908], [0.8 + 0.28808], [-0.6 - 0.41192])
    ]


def test_filler_steps_pay_under_to_go_and_not_under_min():
    rewards = [[0.1], [0.1, 0.9, 0.9, 0.9]]
    assert advantages.to_go(rewards)[1][0] - advantages.to_go(rewards)[0][0] > 2
    assert max(map(abs, flat(advantages.minimum(rewards)))) < 1e-5
    assert flat(advantages.minimum([[0.95] * 3, [0.95] * 10])) == pytest.approx([0] * 13)


def test_advantages_stay_bounded():
    assert flat(advantages.minimum([[0.3, 0.7]] * 8)) == [0] * 16
    assert flat(advantages.minimum([[0.3]] * 7 + [[0.9]])) == pytest.approx([-1.2 / 7] * 7 + [1.2])
    assert flat(advantages.blend([[0.3]] * 8, [True] * 8, 0.5)) == [0] * 8
    assert flat(advantages.to_go([[0.3]] * 8)) == [0] * 8
    assert max(flat(advantages.to_go([[0.3]] * 7 + [[0.9]]))) == pytest.approx(math.sqrt(7))
    assert max(flat(advantages.to_go([[0.99], [0.9901]]))) < 0.01


def test_clipping():
    ratios = torch.tensor([1.5, 1.5, 0.5, 0.5])
    loss = clipped_loss(ratios.log(), torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), clip=0.2)
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])


def test_the_kl_estimate_has_the_right_mean():
    policy, reference = torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1])
    # 0.5 ln(5/9) + 0.5 ln 5
    assert policy @ kl_estimate(policy.log(), reference.log()) == pytest.approx(0.5108, abs=1e-4)
    assert kl_estimate(torch.tensor([-200.0]), torch.zeros(1)).isfinite().all()


def test_the_dpo_loss_and_its_pairs():
    losses = dpo_loss(torch.tensor([3.0, 13.0]), torch.tensor([3.0, 3.0]), beta=0.1)
    assert losses.tolist() == pytest.approx([math.log(2), math.log(1 + 1 / math.e)])
    a, b, c, near = (Episode([[1], [2]], [], [value]) for value in (0.2, 1, -1, 0.25))
    assert (best_and_worst([a, b, c], "min"), best_and_worst([a, near], "min")) == ([b, c], [])
    late_error = Episode([[1], [2, 3]], [], [2, -2])
    assert best_and_worst([a, late_error], "step") == [a, late_error]


def test_each_sampled_token_gets_its_step_s_advantage(byte_tokenizer):
    ids = byte_tokenizer.encode("π\n🙂<|end|>")  # 2 bytes and a newline; 4 bytes and the end
    sample = Sample(PROBLEM, Completion("π\n🙂", "stop", [5], ids, [-1.0] * 8), "wrong")
    result = episode(Rewarded(sample, None), [0.5, -2], PolicyCodec(byte_tokenizer))
    assert result.segments == [[5], ids[:3], ids[3:]]
    assert result.advantages == [0.5] * 3 + [-2] * 5


@pytest.mark.parametrize(
    ("written", "rewards", "each"), [("π\n🙂", [0.3, 0.4], [0.3] * 3 + [0.4] * 5), ("", [0.2], [0.2])]
)
def test_a_given_prefix_has_no_reward_and_no_loss(byte_tokenizer, written, rewards, each):
    before, ids = byte_tokenizer.encode("?a\nπ\n"), byte_tokenizer.encode(f"{written}<|end|>")
    sample = Sample(PROBLEM, Completion(f"a\nπ\n{written}", "stop", before, ids), "wrong")
    member = Rewarded(sample, scored(*[0.1, 0.2, 0.3, 0.4][: len(sample.steps)]), given=4)
    result = episode(member, member.rewards, PolicyCodec(byte_tokenizer))
    assert (member.rewards, result.advantages) == (rewards, each)
    assert (result.segments[0], result.response) == (before, ids)


def test_failures_get_no_reward_and_step_methods_ignore_the_verifier(make_prm):
    scorer = Scorer.load(make_prm())
    solver = Solver(None, lambda *_: "wrong", "lines")
    a, b, too_long = solver.adopt(
        PROBLEM, [Solution(prompt="", steps=s) for s in (["1"], ["2", "3"], ["4"] * 200)]
    )
    cut_off = replace(a, outcome="cut_off", completion=replace(a.completion, token_ids=[1]))

    def run(outcome, advantage, **settings):
        config = SelfPlayConfig(advantage=advantage, **settings)
        (group,) = pull_rewards([[replace(a, outcome=outcome), cut_off, too_long, b, b]], [0], scorer)
        return group_advantages(usable(group, config), config, 0.5)

    for method in ("to_go", "min"):
        assert [len(steps) for steps in run("wrong", method)] == [1, 2, 2]
        assert run("correct", method) == run("wrong", method) == run("undecided", method)
    gained = run("correct", "min", outcome_weight=2)[0][0] - run("correct", "min")[0][0]
    assert gained == pytest.approx(2 * math.sqrt(2))
    assert run("correct", "step") == run("correct", "step", outcome_weight=0.5) != run("wrong", "step")
    assert [len(steps) for steps in run("undecided", "blend")] == [2, 2]
    assert [len(steps) for steps in run("correct", "outcome")] == [1, 200, 2, 2]
    assert run("correct", "min", on_cut_off="wrong")[1][0] < 0


def test_a_problem_without_an_answer_trains_on_the_prm_alone():
    problem, config = Problem(prompt="1 + 1", answer=None), SelfPlayConfig(advantage="blend")
    (sample,) = Solver(None, lambda *_: 1 / 0, "lines").adopt(problem, [Solution(prompt="", response="2")])
    group = [Rewarded(sample, scored(score)) for score in (0.9, 0.1)]
    assert flat(group_advantages(usable(group, config), config, 0)) == pytest.approx([1, -1])


@pytest.mark.parametrize(("keep_error", "prefixes"), [(False, ["a\n", "d\n"]), (True, ["a\nb\n"])])
def test_the_queue_holds_traces_cut_at_their_first_bad_step(keep_error, prefixes):
    queue = RecoveryQueue(RecoveryConfig(share=0.9, keep_error=keep_error))
    false_alarm, sound = rewarded("x\ny\nz", "correct", 1, 0, 1), rewarded("x\ny", "wrong", 1, 1)
    for _ in range(2):
        queue.offer([false_alarm, sound, rewarded("a\nb\nc", "wrong", 0.9, 0.1, 0.2)])
    queue.offer([rewarded("d\ne", "undecided", 0.9, 0.1)])
    assert queue.take(1) == [] and queue.take(8) == [(PROBLEM, prefix) for prefix in prefixes]


def test_a_full_queue_drops_its_oldest():
    queue = RecoveryQueue(RecoveryConfig(share=0.5, size=2))
    for first in "abc":
        queue.offer([rewarded(f"{first}\nx", "wrong", 1, 0)])
    assert queue.take(2) == [(PROBLEM, "b\n")]


CALM = {"reward": 0.5, "step_reward": 0.8, "accuracy": 0.5, "sample_tokens": 20, "steps": 4, "repetition": 0}


@pytest.mark.parametrize(
    ("later", "raised"),
    [
        ({"reward": 0.9, "accuracy": 0.8, "sample_tokens": 60}, []),
        ({"reward": 0.1, "step_reward": 0.4, "accuracy": 0}, []),
        ({"reward": 0.9}, ["accuracy"]),
        ({"accuracy": 0.1}, ["accuracy"]),
        ({"reward": 0.9, "model_version": "next"}, []),
        ({"reward": 0.3, "model_version": "next", "steps": 9}, ["steps"]),
        ({"step_reward": 0.9, "sample_tokens": 40, "steps": 9}, ["sample_tokens", "steps"]),
        (
            {"reward": 0.9, "accuracy": None, "sample_tokens": 5, "repetition": 0.5},
            ["sample_tokens", "repetition"],
        ),
    ],
)
def test_the_monitor(later, raised):
    rows = [CALM | {"update": n, "model_version": "first"} | (later if n > 10 else {}) for n in range(1, 21)]
    rows = [{key: value for key, value in row.items() if value is not None} for row in rows]
    assert list(alarms(rows, MonitorConfig())) == raised


def test_the_monitor_is_silent_through_a_long_and_noisy_run():
    rng = random.Random(0)
    rows = [
        CALM | {"update": n, "model_version": "", "accuracy": rng.random(), "reward": rng.gauss(0.5, 0.1)}
        for n in range(500)
    ]
    assert not any(alarms(rows[:n], MonitorConfig()) for n in range(1, 501))


def test_repetition():
    assert (repetition("so it is so it is so it"), repetition("a b c d e"), repetition("")) == (0.4, 0, 0)


def test_a_dispute_is_the_widest_gap_between_prm_and_verifier():
    agreed = [rewarded("a", "correct", 0.9), rewarded("a", "wrong", 0.2), rewarded("a", "undecided", 1)]
    assert (dispute(agreed), dispute([*agreed, rewarded("a\nb", "wrong", 1, 0.7)])) == (0.2, 0.7)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([True, True, False, None], ("auroc", 3, 1, 0.5)),
        ([True, None, None, None], ("negative_brier", 1, 0, -0.25)),
    ],
)
def test_two_prms_are_compared_on_the_labelled_steps(labels, expected):
    def giving(*scores):
        return SimpleNamespace(
            score=lambda _: Scores(model_version="", results=[scored(*scores)], usage=Usage())
        )

    trace = Trace(prompt="1", completions=list("abcd"), labels=labels)
    found = compare([trace], giving(1, 0.8, 0.1, 1), giving(0.5, 0.9, 0.6, 0))
    assert (found.measure, found.steps, found.old, found.new) == expected


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_an_update_moves_the_sampler_towards_the_advantage(tiny_folder, lora):
    config = EngineConfig(lr=1e-3, lora=lora)
    policy = TrainedPolicy(tiny_folder, config, 0, SamplingConfig(max_new_tokens=6, temperature=0.8))
    engine = Engine(PolicyGradientObjective(policy.backbone, clip=0.2, temperature=0.8), config, updates=1)
    (pair,) = policy.sampler.generate([Request("1 + 1", n=2)])
    batch = [
        Episode([c.prompt_ids, c.token_ids], c.logprobs, [sign] * len(c.token_ids))
        for c, sign in zip(pair, (1.0, -0.5), strict=True)
    ]
    # The trainer sees what the sampler saw, so every ratio starts at 1.
    signs = flat(e.advantages for e in batch)
    assert engine.update(batch)["loss"] == pytest.approx(-sum(signs) / len(signs), abs=1e-5)
    policy.refresh_sampler(engine)

    def gain(completion):
        ids = torch.tensor(
            [*completion.prompt_ids, *completion.token_ids], device=policy.sampler.model.device
        )
        logprobs = (
            (policy.sampler.model(ids[None]).logits[0, :-1] / 0.8).log_softmax(-1).gather(1, ids[1:, None])
        )
        return logprobs[3:].sum() - sum(completion.logprobs)

    assert gain(pair[0]) > 1e-3 > -1e-3 > gain(pair[1])


def test_a_small_share_of_few_groups_still_recovers():
    queue = RecoveryQueue(RecoveryConfig(share=0.1))
    queue.offer([rewarded("a\nx", "wrong", 1, 0)])
    assert queue.take(4) == [(PROBLEM, "a\n")]


def test_an_outcome_model_is_watched_by_its_last_score_and_not_retrained():
    group = [rewarded("a\nb", "wrong", 0.1, 0.9)]
    assert [signs(group, advantage)["reward"] for advantage in ("last", "step")] == [0.9, 0.1]
    assert not SelfPlayConfig(advantage="last").retrains
