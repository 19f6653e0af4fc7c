import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from prm import PRMError, Scorer
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.tokens import PolicyCodec
from prm.records import Problem, Trace
from prm.rl.advantages import ADVANTAGES
from prm.rl.prime import Tokens
from prm.samples import Sample, Solver
from prm.scoring import Failed, Failure, Scored, Scores, Usage
from prm.tasks.verifier import Verifier, VerifierConfig
from prm_train.config import EngineConfig
from prm_train.engine.engine import Engine
from prm_train.models.policy import TrainedPolicy
from prm_train.objectives.dpo import dpo_loss
from prm_train.objectives.policy_gradient import Episode, PolicyGradientObjective, clipped_loss, kl_estimate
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
    return Rewarded(Sample(problem, Completion(text, "stop", token_ids=[1]), outcome), scored(*scores))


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
    assert (best_and_worst([a, b, c]), best_and_worst([a, near])) == ([b, c], [])


def test_dpo_does_not_prefer_giving_up_to_a_wrong_attempt():
    group = [rewarded("a\nb\nc", "wrong", 0.9, 0.1, 0.1), rewarded("a", "undecided", 0.01)]
    assert flat(group_advantages(group, SelfPlayConfig(objective="dpo"), 0)) == pytest.approx([0] * 4)


@pytest.mark.parametrize("repeats", [1, 10])
@pytest.mark.parametrize("score", [0.01, 0.9])
def test_padding_a_right_trace_earns_none_of_the_verdict_s_credit(repeats, score):
    honest, wrong = rewarded("a\nb", "correct", 0.9, 0.9), rewarded("a\nc", "wrong", 0.9, 0.1)
    padded = rewarded("a\nb" + "\nb" * repeats, "correct", 0.9, 0.9, *[score] * repeats)
    rows = group_advantages([padded, honest, wrong, wrong], SelfPlayConfig(), 0)
    assert sum(rows[0]) <= sum(rows[1]) + 1e-9


def test_a_sample_that_never_stops_thinking_ends_at_zero():
    thinking = Sample(PROBLEM, Completion("2", "stop", thinking=True), "undecided")
    scorer = SimpleNamespace(score=lambda _: [scored(0.9)])
    assert pull_rewards([[thinking]], [0], scorer)[0][0].rewards == [0]


def test_each_token_gets_its_step_s_advantage_and_a_separator_that_of_the_next(byte_tokenizer):
    ids = byte_tokenizer.encode("π\n🙂<|end|>")  # 2 bytes and a newline; 4 bytes and the end
    sample = Sample(PROBLEM, Completion("π\n🙂", "stop", [5], ids, [-1.0] * 8), "wrong")
    result = episode(Rewarded(sample, None), [0.5, -2], PolicyCodec(byte_tokenizer))
    assert result.segments == [[5], ids[:2], ids[2:]]
    assert result.advantages == [0.5] * 2 + [-2] * 6


@pytest.mark.parametrize(
    ("written", "rewards", "each"), [("π\n🙂", [0.3, 0.4], [0.3] * 2 + [0.4] * 6), ("", [0.2], [0.2])]
)
def test_a_given_prefix_has_no_reward_and_no_loss(byte_tokenizer, written, rewards, each):
    before, ids = byte_tokenizer.encode("?a\nπ\n"), byte_tokenizer.encode(f"{written}<|end|>")
    sample = Sample(PROBLEM, Completion(f"a\nπ\n{written}", "stop", before, ids), "wrong")
    member = Rewarded(sample, scored(*[0.1, 0.2, 0.3, 0.4][: len(sample.steps)]), given=4)
    result = episode(member, member.rewards, PolicyCodec(byte_tokenizer))
    assert (member.rewards, result.advantages) == (rewards, each)
    assert (result.segments[0], result.response) == (before, ids)


@pytest.mark.parametrize("advantage", ADVANTAGES)
@pytest.mark.parametrize("failure", ["cut_off", "undecided", "too_long", "empty"])
def test_the_policy_s_failures_count_against_it(make_prm, advantage, failure):
    text = {"too_long": "4\n" * 200, "empty": ""}.get(failure, "1 + 1 =")
    outcome = {"too_long": "wrong", "empty": "undecided"}.get(failure, failure)
    failed = Sample(PROBLEM, Completion(text, "stop", token_ids=[1]), outcome)
    ((member,),) = pull_rewards([[failed]], [0], Scorer.load(make_prm()))
    config = SelfPlayConfig(advantage=advantage)
    if not config.takes_verdicts and failure == "undecided":  # then it is for the PRM to see
        member = replace(member, result=scored(0.9).model_copy(update={"end": 0.01}))
    group = usable([member, rewarded("2\n#### 2", "correct", 0.9, 0.9)], config)
    bad, good = group_advantages(group, config, 0.5)
    if of_tokens := ADVANTAGES[advantage].of_tokens:  # which replaces those
        ((bad, good),) = of_tokens([[Tokens([-1.0], [-1.0], one.sample.credit) for one in group]])
    assert max(bad) <= 0 < min(good) and (advantage == "rft" or max(bad) < 0)


def test_our_own_failures_give_no_reward():
    good = rewarded("2", "correct", 0.9)
    unread = Rewarded(Sample(PROBLEM, Completion("", "length"), "cut_off"), None)
    assert usable([unread, good, good], SelfPlayConfig()) == [good, good]
    failed = Failed(error=Failure(code="not_finite", message="not a number"))
    with pytest.raises(PRMError, match="not a number"):
        pull_rewards([[good.sample]], [0], SimpleNamespace(score=lambda _: [failed]))


def test_a_verdict_reaches_the_policy_only_as_the_settings_say():
    def run(outcome, **settings):
        group = [rewarded("a", outcome, 0.5), rewarded("b", "wrong", 0.5)]
        return group_advantages(group, SelfPlayConfig(**settings), 0)

    for settings in ({"advantage": "to_go"}, {"advantage": "min"}, {"outcome_weight": 0}):
        assert run("correct", **settings) == run("wrong", **settings) == [[0], [0]]
    assert run("correct") == run("correct", outcome_weight=0.5) == [[1], [-1]]


def test_a_problem_without_an_answer_trains_on_the_prm_alone():
    problem, config = Problem(prompt="1 + 1", answer=None), SelfPlayConfig(advantage="blend")
    (sample,) = Solver(None, Verifier(VerifierConfig(lambda *_: 1 / 0)), "lines").adopt(
        [Trace.of(problem, response="2")]
    )
    group = [Rewarded(sample, scored(score)) for score in (0.9, 0.1)]
    assert flat(group_advantages(group, config, 0)) == pytest.approx([1, -1])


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
CALM |= {"unanswered": 0}


@pytest.mark.parametrize(
    ("later", "raised"),
    [
        ({"reward": 0.9, "accuracy": 0.8, "sample_tokens": 60}, []),
        ({"reward": 0.1, "step_reward": 0.4, "accuracy": 0}, []),
        ({"reward": 0.9}, ["accuracy"]),
        ({"accuracy": 0.7, "unanswered": 0.1}, ["unanswered"]),
        ({"accuracy": 0.7, "repetition": 0.3}, ["repetition"]),
        ({"accuracy": 0.1}, ["accuracy"]),
        ({"reward": 0.9, "model_version": "next"}, []),
        ({"reward": 0.3, "model_version": "next", "steps": 9}, ["steps"]),
        ({"step_reward": 0.9, "sample_tokens": 40, "steps": 9}, ["sample_tokens", "steps"]),
        (
            {"reward": 0.9, "accuracy": None, "sample_tokens": 5, "repetition": 0.5},
            ["repetition", "sample_tokens"],
        ),
    ],
)
def test_the_monitor(later, raised):
    rows = [CALM | {"update": n, "model_version": "first"} | (later if n > 10 else {}) for n in range(1, 21)]
    rows = [{key: value for key, value in row.items() if value is not None} for row in rows]
    found = alarms(rows, MonitorConfig())
    assert list(found) == raised and "_" not in "".join(found.values())


def test_the_monitor_is_silent_through_a_long_and_noisy_run():
    rng = random.Random(0)
    rows = [
        CALM | {"update": n, "model_version": "", "accuracy": rng.random(), "reward": rng.gauss(0.5, 0.1)}
        for n in range(500)
    ]
    assert not any(alarms(rows[:n], MonitorConfig()) for n in range(1, 501))


def test_repetition():
    assert (repetition("so it is so it is so it"), repetition("a b c d e"), repetition("")) == (0.4, 0, 0)
    for sentence in (
        "\u6240\u4ee5\u7b54\u6848\u662f\u4e03\u3002",
        "\u0e04\u0e33\u0e15\u0e2d\u0e1a",
        "so,it,is,",
    ):
        assert repetition(sentence) == 0 and repetition(sentence * 80) > 0.7


def test_the_share_with_no_answer():
    unverified = Problem(prompt="1 + 1")
    group = [rewarded("2", outcome, 1) for outcome in ("correct", "wrong", "undecided", "cut_off")]
    group += [rewarded(text, "undecided", 1, problem=unverified) for text in ("#### 2", "1 + 1 =")]
    assert signs(group, ADVANTAGES["step"])["unanswered"] == 0.5


def test_a_dispute_is_the_widest_gap_between_prm_and_verifier():
    agreed = [rewarded("a", "correct", 0.9), rewarded("a", "wrong", 0.2), rewarded("a", "undecided", 0.1)]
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
    assert [signs(group, ADVANTAGES[advantage])["reward"] for advantage in ("last", "step")] == [0.9, 0.1]
    assert not SelfPlayConfig(advantage="last").retrains
