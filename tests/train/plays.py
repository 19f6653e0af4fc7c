"""Shared by the self-play tests, and importable by their ranks. tests/cli plays against the real service."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

from prm import Scorer
from prm.policies.base import SamplingConfig
from prm.settings import derive_seed
from prm_train.config import TrainConfig
from prm_train.engine.job import Job
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.run import play_rounds
from prm_train.selfplay.setup import LocalService, OwnPRM, SelfPlaySetup, Service
from tests.train.runs import weights


def play(
    policy,
    model,
    problems,
    out,
    client=LocalService,
    /,
    wandb_project=None,
    training=None,
    held_out=2,
    max_new_tokens=48,
    **settings,
):
    small = {"rounds": 1, "updates": 3, "problems": 4, "group_size": 4, "lr": 1e-3, "retrain_updates": 0}
    small["label"] = {"rollouts": 2, "samples": 4}
    config, sampling = (
        SelfPlayConfig(**small | settings),
        SamplingConfig(max_new_tokens=max_new_tokens, batch_size=256),
    )
    prm = OwnPRM(model, Scorer.load(model).model_version, training or TrainConfig(lr=1e-3, validation=0.3))
    service = Service(partial(client, model, out), out)
    plan = SelfPlaySetup(
        str(policy), problems, config, sampling, prm, validation=copy.deepcopy(problems[:held_out])
    )
    job = Job("Play", out, derive_seed(0, "Self-play"), wandb_project)
    # The tests' policy knows only its own problems, so copies of them pass for held-out ones.
    with mock.patch("prm_train.selfplay.run.identity", id):
        return play_rounds(plan, job, partial(nullcontext, service))


def last_policy(out):
    return out / "last-policy" if (out / "last-policy").exists() else out / "policy"


def assert_same_policy(a, b, tolerance=1e-4):
    for ours, theirs in (map(weights, (a / "policy", b / "policy")), map(weights, map(last_policy, (a, b)))):
        assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < tolerance
