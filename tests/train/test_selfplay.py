import math
from dataclasses import replace

import pytest
import torch

from prm import Item, Scorer
from prm.data.records import Problem
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.samples import Sample, Solver
from prm.policies.tokens import PolicyCodec
from prm.rl import advantages
from prm_train.config import EngineConfig
from prm_train.engine import Engine
from prm_train.objectives.policy_gradient import Episode, PolicyGradientObjective, clipped_loss
from prm_train.policy import TrainedPolicy
from prm_train.selfplay.episodes import episode, group_advantages, pull_rewards

PROBLEM = Problem(prompt="1 + 1", answer="2")


def flat(rows):
    return [value for row in rows for value in row]


def test_outcome():
    assert advantages.outcome([[0.1, 0.2], [0.9]], [True, False]) == [[1, 1], [-1]]


def test_to_go():
    # The mean is 0.5 and the spread 0.4, so the steps normalise to 1, 1, -1, -1.
    assert flat(advantages.to_go([[0.9, 0.9, 0.1], [0.1]])) == pytest.approx([1, 0, -1, -1])


def test_blend():
    rewards, correct = [[1, 1], [1], [0]], [True, False, False]
    assert advantages.blend(rewards, correct, 0) == advantages.outcome(rewards, correct)
    # 0.1 + 0.9 * (0.9 + 0.81) / 2, then 0.9 * 0.9, then 0: a mean of 0.55983 and a spread of 0.39661.
    assert flat(advantages.blend(rewards, correct, 1)) == pytest.approx(
        [0.7808, 0.7808, 0.6308, -1.4116], abs=1e-3
    )


def test_advantages_stay_bounded():
    assert flat(advantages.to_go([[0.3]] * 8)) == [0] * 8
    assert max(flat(advantages.to_go([[0.3]] * 7 + [[0.9]]))) == pytest.approx(math.sqrt(7))
    assert max(flat(advantages.to_go([[0.99], [0.9901]]))) < 0.01


def test_clipping():
    ratios = torch.tensor([1.5, 1.5, 0.5, 0.5])
    loss = clipped_loss(ratios.log(), torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), clip=0.2)
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])


def test_each_sampled_token_gets_its_step_s_advantage(byte_tokenizer):
    ids = byte_tokenizer.encode("π\n🙂<|end|>")  # 2 bytes and a newline; 4 bytes and the end
    sample = Sample(PROBLEM, Completion("π\n🙂", "stop", [5], ids, [-1.0] * 8), "wrong")
    result = episode(sample, [0.5, -2], PolicyCodec(byte_tokenizer), "lines")
    assert result.segments == [[5], ids[:3], ids[3:]]
    assert result.advantages == [0.5] * 3 + [-2] * 5


def test_failures_get_no_reward_and_to_go_ignores_the_verifier(make_prm):
    scorer = Scorer.load(make_prm())
    solver = Solver(None, lambda *_: "wrong", "lines")
    a, b, too_long = (
        solver.adopt(PROBLEM, Item(prompt="", steps=s)) for s in (["1"], ["2", "3"], ["4"] * 200)
    )
    group = [a, replace(a, outcome="cut_off"), too_long, b]

    def run(outcome, method):
        (rewarded,) = pull_rewards([[replace(a, outcome=outcome), *group[1:]]], scorer, method)
        return group_advantages(rewarded, method, 0.5)

    assert [len(steps) for steps in run("wrong", "to_go")] == [1, 2]
    assert run("correct", "to_go") == run("wrong", "to_go") == run("undecided", "to_go")
    assert [len(steps) for steps in run("undecided", "blend")] == [2]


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
